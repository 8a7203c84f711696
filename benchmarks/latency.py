"""Time one picture through each interface, beside one image through the user's own compiled classifier.

The pictures are JPEG files at the model's size, and the same enlarged to a phone's 12 megapixels and given some grain.
"""

import base64
import contextlib
import io
import itertools
import json
import tempfile
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

import keras_advdetect as kad
from benchmarks import common
from keras_advdetect.data import pictures

PHONE = (4032, 3024)
REPEATS = 12


def as_jpeg(picture: np.ndarray, size: tuple[int, int] | None = None) -> bytes:
    image, file = Image.fromarray(picture.squeeze()), io.BytesIO()
    if size:
        large = np.asarray(image.resize(size))
        image = Image.fromarray(
            np.uint8(np.clip(large + np.random.default_rng(0).integers(-6, 7, large.shape), 0, 255))
        )
    image.save(file, "JPEG", quality=90)
    return file.getvalue()


def over_rest(address: str, file: bytes) -> Any:
    body = {"signature_name": "pictures", "instances": [{"b64": base64.b64encode(file).decode()}]}
    with urllib.request.urlopen(f"http://{address}/v1/models/guard:predict", json.dumps(body).encode()) as answer:
        return json.load(answer)


def in_turn(route: Callable[[bytes], Any], files: list[bytes]) -> Callable[[], Any]:
    """Each call sends another file, since the history answers a repeated one sooner."""
    remaining = itertools.cycle(files)
    return lambda: route(next(remaining))


def main() -> None:
    parser = common.parser(__doc__, "latency")
    parser.add_argument("guard", type=Path, help="a guard of that classifier")
    args = parser.parse_args()
    model, guard = kad.guard.load(args.model), kad.guard.load(args.guard)
    spec, images = guard.card.pixels, guard.read(args.data, REPEATS + 1).images
    small = spec.to_pictures(images)
    sizes = {"the model's size": [as_jpeg(each) for each in small], "12 MP": [as_jpeg(each, PHONE) for each in small]}
    forward, columns = tf.function(lambda images: model(images)), []

    with contextlib.ExitStack() as stack:
        version = kad.export(guard, stack.enter_context(tempfile.TemporaryDirectory()))
        export = tf.saved_model.load(version)
        servers = [kad.serving.Server(version, port=0, rest_port=0, history=store) for store in (None, "memory")]
        plain, remembering = (stack.enter_context(kad.serving.Client(stack.enter_context(s).address)) for s in servers)
        routes: dict[str, Callable[[bytes], Any]] = {
            "the classifier, after `load_img`": lambda file: forward(_loaded(file, spec)),
            "`guard.inspect`": lambda file: guard.inspect(pictures.model_input(file, spec)[None]),
            "`guard.explain`": guard.explain,
            "SavedModel, `pictures`": lambda file: export.signatures["pictures"](tf.constant([file])),
            "gRPC client": plain.predict,
            "gRPC client, with the history": remembering.predict,
            "REST": lambda file: over_rest(servers[0].rest_address, file),
        }
        for files in sizes.values():
            times = common.side_by_side({name: in_turn(route, files) for name, route in routes.items()}, REPEATS)
            first = next(iter(times.values()))
            columns.append([f"{1000 * took:.0f} ms, {took / first:.1f}×" for took in times.values()])
    table = common.table(["one JPEG through", *sizes], zip(routes, *columns, strict=True))
    common.publish(args.output / f"{args.model.stem}.md", table)


def _loaded(file: bytes, spec: kad.data.InputSpec) -> np.ndarray:
    mode = "rgb" if spec.unit_shape[2] == 3 else "grayscale"
    picture = keras.utils.load_img(io.BytesIO(file), mode, spec.shape[:2], "bilinear")
    return spec.from_pictures(np.asarray(picture))


if __name__ == "__main__":
    main()
