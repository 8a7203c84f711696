"""Starts the command. It stands outside the package so that it can quieten TensorFlow before that is imported."""

import contextlib
import gc
import os
import sys
import tempfile
from collections.abc import Iterator


@contextlib.contextmanager
def _muted() -> Iterator[None]:
    """Drop what C++ writes to standard error as it loads, which no setting reaches."""
    kept = os.dup(2)
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(kept, 2)
            os.close(kept)


def main() -> None:
    for name, value in {"TF_CPP_MIN_LOG_LEVEL": "3", "GRPC_VERBOSITY": "NONE", "NO_GCE_CHECK": "true"}.items():
        os.environ.setdefault(name, value)
    gc.disable()  # what TensorFlow makes as it loads lives to the end, and each collection would walk it all
    with _muted():
        from keras_advdetect import cli  # noqa: PLC0415

        cli.start_tensorflow()
    gc.freeze()
    gc.enable()
    try:
        status = cli.main()
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has gone, as `head` does: there is nobody to tell
        os._exit(141)
    sys.exit(status)


if __name__ == "__main__":
    main()
