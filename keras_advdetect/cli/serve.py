"""The command `serve`."""

import json
import signal
import threading
from argparse import Namespace
from pathlib import Path

import keras_advdetect as kad
from keras_advdetect.cli.common import Result
from keras_advdetect.cli.options import NewCommand


def register(command: NewCommand) -> None:
    add = command(serve, "models/guard --port 8500 --model-name guard")
    add("model_dir", type=Path, help="the folder of numbered versions; the newest is served")
    add("--port", type=int, default=8500, help="0 takes a free one (default: %(default)s)")
    add("--model-name", default="guard", help="(default: %(default)s)")
    add("--host", default="127.0.0.1", help="0.0.0.0 opens it to the network, without TLS (default: %(default)s)")


def serve(args: Namespace) -> Result:
    """Answer TF Serving's gRPC calls from an export."""
    stop = threading.Event()
    with kad.serving.Server(args.model_dir, port=args.port, model_name=args.model_name, host=args.host) as server:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: stop.set())
        facts = {"model_name": args.model_name, "version": server.version, "address": server.address}
        print(
            json.dumps(facts) if args.json else "Serving {model_name} version {version} on {address}".format(**facts),
            flush=True,
        )
        while not stop.wait(0.2):  # a signal that lands on one of gRPC's threads does not wake this one
            pass
    return Result("Stopped.", {"stopped": True})
