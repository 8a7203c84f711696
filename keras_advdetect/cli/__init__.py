"""The command `keras-advdetect`."""

import json
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Sequence

import tensorflow as tf

from keras_advdetect.cli.arguments import parser
from keras_advdetect.files import printable

ERROR = 2  # the exit code that argparse uses too
INTERRUPTED = 130


def start_tensorflow() -> None:
    """Have TensorFlow look for devices now, and silence its warnings from here on."""
    tf.config.list_logical_devices()
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).setLevel(logging.ERROR)
    if not sys.warnoptions:
        warnings.simplefilter("ignore")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Its result goes to standard output, and progress and errors to standard error."""
    args = parser().parse_args(argv)
    try:
        result = args.run(args)
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:  # left uncaught it would exit with 1, which means that a guard failed its gate
        if os.environ.get("KERAS_ADVDETECT_TRACEBACK"):
            traceback.print_exc()
        print(f"keras-advdetect {args.command}: {_in_one_line(error)}", file=sys.stderr)
        return ERROR
    print(json.dumps(result.facts) if args.json else printable(result.text))
    return result.status


def _in_one_line(error: Exception) -> str:
    message = printable(" ".join(str(getattr(error, "message", error)).split()))
    if isinstance(error, OSError | TypeError | ValueError):
        return message
    return f"{type(error).__name__}: {message} (KERAS_ADVDETECT_TRACEBACK=1 shows where)"
