"""Time exports against `model.export()` of the bare classifier, and then the embedded server under load."""

import functools
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

import keras_advdetect as kad
from benchmarks import common


def against_the_classifier(exports: dict[str, str], images: np.ndarray, batches: list[int]) -> str:
    models, rows = {name: tf.saved_model.load(path) for name, path in exports.items()}, []
    for size in batches:
        batch = tf.constant(images[:size])
        calls = {name: functools.partial(model.signatures["serving_default"], batch) for name, model in models.items()}
        bare, *others = common.side_by_side(calls, 60 if size == 1 else 9).values()
        rows.append([size, f"{1000 * bare:.1f} ms", *(f"{each / bare:.2f}×" for each in others)])
    return common.table(["batch", *exports], rows)


def under_load(export: str, images: np.ndarray, requests: int, clients: int) -> str:
    command = [sys.executable, "-m", "keras_advdetect_launcher", "serve", export, "--port", "0", "--json"]
    model, batch = tf.saved_model.load(export), tf.constant(images)
    local = model.signatures["serving_default"]
    expected, memory = local(batch)["reconstruction_error"].numpy(), []
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            address = json.loads(server.stdout.readline())["address"]
            stub = prediction_service_pb2_grpc.PredictionServiceStub(grpc.insecure_channel(address))

            def ask(index: int) -> float:
                row, malformed, start = index % len(images), index % 20 == 19, time.perf_counter()
                tensor = tf.make_tensor_proto(images[row] if malformed else images[row : row + 1])
                request = predict_pb2.PredictRequest(model_spec={"name": "guard"}, inputs={"images": tensor})
                try:
                    found = tf.make_ndarray(stub.Predict(request, 60).outputs["reconstruction_error"])
                    assert not malformed and np.isclose(found[0], expected[row], rtol=1e-3)
                except grpc.RpcError as error:
                    assert malformed and error.code() == grpc.StatusCode.INVALID_ARGUMENT
                if index in (requests // 10, requests - 1):
                    memory.append(int(Path(f"/proc/{server.pid}/statm").read_text().split()[1]) / 256)
                return np.nan if malformed else time.perf_counter() - start

            with ThreadPoolExecutor(clients) as pool:
                p50, p99 = 1000 * np.nanpercentile(list(pool.map(ask, range(requests))), [50, 99])
            with kad.serving.Client(address) as client:
                times = common.side_by_side({"local": lambda: local(batch), "gRPC": lambda: client.predict(images)}, 15)
        finally:
            server.terminate()
            server.communicate()
    return (
        f"{requests} requests from {clients} clients, all answered rightly: p50 {p50:.0f} ms, p99 {p99:.0f} ms. "
        f"Memory {memory[0]:.0f} MiB after a tenth, {memory[1]:.0f} MiB at the end. "
        f"At batch {len(images)}, gRPC has {times['local'] / times['gRPC']:.0%} of the throughput in process.\n"
    )


def main() -> None:
    parser = common.parser(__doc__, "serving")
    parser.add_argument("guards", type=Path, nargs="+", help="guards of that classifier; the first is put under load")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--clients", type=int, default=32)
    args = parser.parse_args()
    guards = {path.stem: kad.guard.load(path) for path in args.guards}
    images = next(iter(guards.values())).read(args.data, max(args.batches)).images
    with tempfile.TemporaryDirectory() as folder:
        kad.guard.load(args.model).export(f"{folder}/bare", verbose=False)
        exports = {name: kad.export(guard, f"{folder}/{name}") for name, guard in guards.items()}
        text = against_the_classifier({"classifier": f"{folder}/bare", **exports}, images, args.batches)
        if args.requests:
            text += "\n" + under_load(next(iter(exports.values())), images, args.requests, args.clients)
    common.publish(args.output / f"{args.model.stem}.md", text)


if __name__ == "__main__":
    main()
