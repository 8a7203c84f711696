import os

os.environ["NO_GCE_CHECK"] = "true"

import keras
import numpy as np
import pytest
from PIL import Image

import keras_advdetect as kad
from keras_advdetect import digits

NAMES = ["=1+1", "<img src=x id=injected>", "deux é", *(f"n{digit}" for digit in range(3, 10))]


@pytest.fixture(autouse=True)
def seeded():
    """A model that a test builds gets the same weights in every run, whichever tests came before."""
    keras.utils.set_random_seed(0)


@pytest.fixture(scope="session")
def data():
    """Digits that the classifier has not seen: 1,500 to fit on, and 2,000 to test on."""
    images, labels = digits.load()
    return {"fit": (images[2500:4000], labels[2500:4000]), "test": (images[4000:], labels[4000:])}


@pytest.fixture(scope="session")
def model():
    images, labels = digits.load()
    return digits.train_classifier(images[:2500], labels[:2500], epochs=4)


@pytest.fixture(scope="session")
def guard(model, data):
    return kad.fit_detectors(model, data["fit"], seed=0, verbose=False)


@pytest.fixture(scope="session")
def exported(guard, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    kad.export(guard, folder, details=True)
    return folder


@pytest.fixture(scope="session")
def folder(data, tmp_path_factory):
    """400 digits as PNG files, in folders named as `NAMES`."""
    root = tmp_path_factory.mktemp("pictures")
    for index, (image, label) in enumerate(zip(*(part[:400] for part in data["fit"]), strict=True)):
        (root / NAMES[label]).mkdir(exist_ok=True)
        Image.fromarray(np.uint8(np.round(255 * image[..., 0]))).save(root / NAMES[label] / f"{index}.png")
    return root
