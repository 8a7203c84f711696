"""Attacks on picture files at their own size, which then reach the guard through its preprocessing."""

import numpy as np
import tensorflow as tf

from keras_advdetect import attacks as a
from keras_advdetect.data import InputSpec, pictures
from keras_advdetect.evaluation.trials import Runner, describe
from keras_advdetect.progress import progress

JPEG_QUALITY = 85  # as phones and browsers save
MAX_SIDE = 768  # a larger picture is shrunk first, as an attacker may do, to bound the time and memory
MAX_SIZES = 4  # an attack is compiled for each size, so files of more sizes than this get only one attack


def run_on_files(runner: Runner, epsilon: float) -> None:
    """Attack the files behind the images under test, if there are any and they differ from the model's size."""
    spec = runner.clean.spec
    if runner.clean.files is None:
        return
    originals = [_original(file, spec) for file in runner.clean.files]
    if (shapes := {picture.shape for picture in originals}) == {spec.unit_shape}:
        return
    suite: list[a.Attack] = [a.JpegPGD(epsilon, JPEG_QUALITY, seed=runner.seed())]
    if len(shapes) <= MAX_SIZES:
        suite += [a.LuminancePGD(epsilon, seed=runner.seed()), a.Patch(seed=runner.seed())]
    for attack in suite:
        with progress(name := describe(attack, "on the file"), len(originals), runner.verbose) as advance:
            attacked = a.ThroughResize(attack)(runner.guard, originals, runner.clean.labels, on_batch=advance)
        prepared = [spec.preprocessing.prepare(tf.constant(picture), spec.shape) for picture in attacked]
        resized, scaling_attacks = map(np.stack, zip(*prepared, strict=True))
        images = spec.from_unit(resized / np.float32(255))
        flags = runner.guard.inspect(images)["is_adversarial"] | scaling_attacks
        runner.record(name, "ThroughResize", "classifier", None, runner.all_rows, images, flags)


def _original(file: pictures.File, spec: InputSpec) -> np.ndarray:
    picture = pictures.full_size(file, spec)
    if max(picture.shape[:2]) > MAX_SIDE:
        picture = tf.image.resize(picture, (MAX_SIDE, MAX_SIDE), preserve_aspect_ratio=True, antialias=True).numpy()
    return np.round(255 * picture.clip(0, 1)).astype(np.uint8)
