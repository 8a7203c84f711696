"""Measure the check for image-scaling attacks, on clean pictures and on attacks made from them.

    python -m benchmarks.scaling photos/ --sides 28 56 74

Each attack replaces just the pixels that the resize reads with those of the next picture in the folder.
"""

import argparse
import itertools

import numpy as np
import tensorflow as tf
from PIL import Image

from keras_advdetect.data import Preprocessing, formats, pictures


def hidden_in(cover: np.ndarray, hidden: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """An image-scaling attack: `cover`, changed only where the resize reads, so that it resizes to `hidden`."""
    pixels = tf.constant(cover[None], tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(pixels)
        resized = preprocessing.apply(pixels, hidden.shape[:2])
    read = tf.convert_to_tensor(tape.gradient(resized, pixels))[0].numpy() != 0
    enlarged = Image.fromarray(hidden).resize(cover.shape[1::-1], Image.Resampling.NEAREST)
    return np.where(read, enlarged, cover)


def is_flagged(picture: np.ndarray, side: int, preprocessing: Preprocessing) -> bool:
    try:
        pictures.load(picture, (side, side, 3), preprocessing)
    except pictures.ScalingAttack:
        return True
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="colour pictures")
    parser.add_argument("--sides", type=int, nargs="+", default=[224], help="the model sizes to try")
    parser.add_argument("--images", type=int, default=200)
    args = parser.parse_args()
    files = itertools.islice(formats.find(args.folder), args.images)
    covers = [np.asarray(Image.fromarray(pictures.decode(file).squeeze()).convert("RGB")) for file in files]
    print("| resize | side | pixels changed | clean flagged | attacks flagged |\n| --- | --- | --- | --- | --- |")
    for interpolation, side in itertools.product(("nearest", "bilinear", "bicubic"), args.sides):
        preprocessing = Preprocessing(interpolation=interpolation, antialias=False)
        small = [pictures.load(cover, (side, side, 3), Preprocessing()) for cover in covers]
        attacks = [hidden_in(*pair, preprocessing) for pair in zip(covers, small[1:] + small[:1], strict=True)]
        changed = np.mean([np.any(a != b, 2).mean() for a, b in zip(attacks, covers, strict=True)])
        clean, attacked = (
            sum(is_flagged(picture, side, preprocessing) for picture in each) for each in (covers, attacks)
        )
        print(f"| {interpolation} | {side} | {changed:.0%} | {clean} of {len(covers)} | {attacked} of {len(covers)} |")


if __name__ == "__main__":
    main()
