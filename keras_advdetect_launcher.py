"""Starts the command. It stands outside the package so that it can quieten TensorFlow before that is imported."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def _muted() -> Iterator[None]:
    """Drop what C++ writes to standard error as it loads, which no setting reaches."""
    kept = os.dup(2)
    with open(os.devnull, "wb") as sink:
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(kept, 2)
            os.close(kept)


def _run() -> int:
    for name, value in {"TF_CPP_MIN_LOG_LEVEL": "3", "GRPC_VERBOSITY": "NONE", "NO_GCE_CHECK": "true"}.items():
        os.environ.setdefault(name, value)
    gc.disable()  # the objects that TensorFlow makes as it loads are never freed, so collecting them wastes time
    with _muted():
        from keras_advdetect import cli  # noqa: PLC0415

        cli.start_tensorflow()
    gc.freeze()
    gc.enable()
    status = cli.main()
    sys.stdout.flush()
    return status


def main() -> None:
    try:
        sys.exit(_run())
    except BrokenPipeError:  # the reader has closed the pipe, as `head` does
        os._exit(141)
    except Exception as error:  # the package cannot be imported, or the result cannot be written
        print(f"keras-advdetect: {error}", file=sys.stderr, flush=True)
        os._exit(2)  # without flushing standard output again


if __name__ == "__main__":
    main()
