"""A small transfer-learning classifier behind an upload form: attacks on its JPEG files, and other ways to load them.

`model` is an ImageNet classifier of [0, 255] images, whose features are used at 80 px. `data` is a folder of about
1,000 JPEG files with a CSV file of `file` and `imagenet_class`.
"""

import csv
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from PIL import Image

import keras_advdetect as kad
from benchmarks import common, realistic
from keras_advdetect.backend import frozen
from keras_advdetect.metrics import Rate

SIDE = 80
FIRST_CLASSES = (151, 398)  # of ImageNet's mammals, roughly, and of its objects: the three classes lie between them
TRAIN, FIT = 300, 450
INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "area")


def transfer_model(backbone: keras.Model, images: np.ndarray, labels: np.ndarray) -> keras.Model:
    keras.utils.set_random_seed(0)
    pooled = keras.Model(backbone.input, backbone.layers[-1].input)
    features = keras.models.clone_model(pooled, keras.Input((SIDE, SIDE, 3)))
    features.set_weights(pooled.get_weights())
    head = keras.Sequential([layers.Dropout(0.3), layers.Dense(3, "softmax")])
    head.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
    head.fit(features.predict(images, verbose=0), labels, epochs=40, verbose=0)
    return keras.Model(features.input, head(features.output))


def pgd_on_files(classifier: kad.Classifier, pictures: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Ten steps at 4/255 through the resize, with no knowledge of the guard or of the JPEG file to come."""
    logits = frozen.freeze(classifier.network.input, classifier.network.output["logits"])

    @tf.function(autograph=False, reduce_retracing=True)
    def step(attacked: tf.Tensor, clean: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        found = logits(tf.image.resize(attacked, (SIDE, SIDE), antialias=True))
        (gradient,) = tf.gradients(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, found), attacked)
        return tf.clip_by_value(tf.clip_by_value(attacked + tf.sign(gradient), clean - 4, clean + 4), 0, 255)

    attacked = pictures
    for _ in range(10):
        attacked = step(attacked, pictures, labels).numpy()
    return attacked


def main() -> None:
    args = common.parser(__doc__, "uploads").parse_args()
    with next(Path(args.data).glob("*.csv")).open() as file:
        rows = list(csv.DictReader(file))
    files = np.array([str(Path(args.data, row["file"])) for row in rows])
    labels = np.digitize([int(row["imagenet_class"]) for row in rows], FIRST_CLASSES)
    pictures = np.float32([Image.open(file).convert("RGB") for file in files])

    def resized(pictures: np.ndarray) -> np.ndarray:
        return tf.image.resize(pictures, (SIDE, SIDE), antialias=True).numpy().round()

    if not (path := args.output / "guard.keras").exists():
        model = transfer_model(kad.guard.load(args.model), resized(pictures[:TRAIN]), labels[:TRAIN])
        kad.fit_detectors(model, (list(files[TRAIN : TRAIN + FIT]), labels[TRAIN : TRAIN + FIT]), seed=0).save(path)
    guard, (files, labels, pictures) = kad.guard.load(path), (part[TRAIN + FIT :] for part in (files, labels, pictures))

    def flagged(images: np.ndarray) -> Rate:
        return Rate.of(guard.inspect(np.clip(images, 0, 255))["is_adversarial"])

    right = guard.inspect(resized(pictures))["class_id"] == labels
    attacked = pgd_on_files(guard.classifier, pictures[right][:150], labels[right][:150])
    out = guard.inspect(resized(255 * realistic.saved_as_pictures(attacked / 255, quality=85)))
    rates = {
        "accuracy": Rate.of(right),
        "PGD on the file, saved at quality 85": Rate.of(out["is_adversarial"][out["class_id"] != labels[right][:150]]),
        "false alarms, as in fitting": flagged(resized(pictures)),
    }
    for method in INTERPOLATIONS:  # `image_dataset_from_directory` calls `tf.image.resize` in this way
        rates[f"false alarms, tf.image.resize, {method}"] = flagged(tf.image.resize(pictures, (SIDE, SIDE), method))
    for method in ("nearest", "bilinear", "lanczos"):
        loaded = [keras.utils.load_img(file, target_size=(SIDE, SIDE), interpolation=method) for file in files]
        rates[f"false alarms, load_img, {method}"] = flagged(np.float32(loaded))
    common.publish(args.output / "table.md", common.table(["", "share"], rates.items()))


if __name__ == "__main__":
    main()
