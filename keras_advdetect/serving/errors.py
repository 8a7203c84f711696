"""How the server says no."""

import grpc

Code = grpc.StatusCode


class ServingError(Exception):
    """Ends a request with one of TF Serving's status codes, over gRPC and REST alike."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        # The message may quote the request, and gRPC drops a status whose headers pass 8 KiB.
        super().__init__(message[:500])
        self.code = code
