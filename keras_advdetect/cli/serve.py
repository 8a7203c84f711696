"""The command `serve`."""

import json
import signal
import threading
from argparse import Namespace
from pathlib import Path

import keras_advdetect as kad
from keras_advdetect.cli.common import Result
from keras_advdetect.cli.options import NewCommand, count
from keras_advdetect.serving.history import CAPACITY, TTL


def register(command: NewCommand) -> None:
    add = command(serve, "models/guard --port 8500 --rest-port 8501 --history memory")
    add("model_dir", type=Path, nargs="?", help="the folder of numbered versions; the newest is served")
    add("--port", type=int, default=8500, help="for gRPC; 0 takes a free one (default: %(default)s)")
    add("--rest-port", type=int, metavar="PORT", help="for TF Serving's REST API, and /metrics for Prometheus")
    add("--model-name", default="guard", help="(default: %(default)s)")
    add("--host", default="127.0.0.1", help="0.0.0.0 opens it to the network, without TLS (default: %(default)s)")
    add("--history", metavar="STORE", help="also flag an image by the queries before it: memory, or a redis:// URL")
    add("--history-capacity", type=count, metavar="N", help=f"the most images to remember (default: {CAPACITY})")
    add("--history-ttl", type=float, metavar="SECONDS", help=f"how long to remember an image (default: {TTL:.0f})")
    add("--upstream", metavar="HOST:PORT", help="leave the computing to the TF Serving at this gRPC address")


def serve(args: Namespace) -> Result:
    """Answer TF Serving's gRPC and REST calls from an export."""
    stop = threading.Event()
    options = {name: getattr(args, name) for name in ("port", "rest_port", "model_name", "host", "upstream")}
    with kad.serving.Server(args.model_dir, history=_history(args), **options) as server:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: stop.set())
        facts = {name: getattr(server, name) for name in ("version", "address", "rest_address")}
        print(json.dumps({"model_name": args.model_name, **facts}) if args.json else _banner(args, server), flush=True)
        while not stop.wait(0.2):  # a signal that lands on one of gRPC's threads does not wake this one
            pass
    return Result("Stopped.", {"stopped": True})


def _history(args: Namespace) -> kad.serving.History | None:
    given = {"capacity": args.history_capacity, "ttl": args.history_ttl}
    limits = {name: value for name, value in given.items() if value is not None}
    if args.history is None:
        if limits:
            raise ValueError("--history-capacity and --history-ttl need --history.")
        return None
    if args.model_dir is None:
        raise ValueError("--history needs the folder of the export, which holds its radius.")
    return kad.serving.History(args.model_dir, args.history, **limits)


def _banner(args: Namespace, server: kad.serving.Server) -> str:
    source = f"from {args.upstream}" if args.upstream else f"version {server.version}"
    rest = f", with REST and /metrics on http://{server.rest_address}" if server.rest_address else ""
    return f"Serving {args.model_name} {source} on {server.address}{rest}"
