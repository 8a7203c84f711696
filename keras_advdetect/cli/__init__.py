"""The command `keras-advdetect`."""

import json
import logging
import os
import sys
import warnings
from collections.abc import Sequence

import tensorflow as tf

from keras_advdetect.cli.arguments import parser

BAD_INPUT = 2  # as argparse's own
INTERRUPTED = 130


def start_tensorflow() -> None:
    """Have TensorFlow look for devices now, and keep its advice to itself from here on."""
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
    except (OSError, TypeError, ValueError) as error:
        if os.environ.get("KERAS_ADVDETECT_TRACEBACK"):
            raise
        print(f"keras-advdetect {args.command}: {error}", file=sys.stderr)
        return BAD_INPUT
    print(json.dumps(result.facts) if args.json else result.text)
    return result.status
