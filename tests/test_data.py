import io
import shlex

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import keras_advdetect as kad
from keras_advdetect.data import fingerprints, pictures, records
from keras_advdetect.loading import read
from tests import forms
from tests.conftest import NAMES

slices = tf.data.Dataset.from_tensor_slices


class Batches(keras.utils.PyDataset):
    def __init__(self, images, labels):
        super().__init__()
        self.images, self.labels = images, labels

    def __len__(self):
        return len(self.images) // 50

    def __getitem__(self, index):
        return self.images[50 * index : 50 * index + 50], self.labels[50 * index : 50 * index + 50]


def npz(images, labels, folder):
    np.savez(folder / "digits.npz", x_train=forms.pictures(images)[..., 0], y_train=labels)
    return folder / "digits.npz"


def tfrecords(images, labels, folder):
    with tf.io.TFRecordWriter(str(folder / "digits.tfrecord")) as writer:
        for record in map(records.write, forms.pictures(images), labels):
            writer.write(record)
    return folder / "*.tfrecord"


def stored_in_tfds(images, labels, folder):
    return forms.store_in_tfds("few_digits", {"train": (forms.pictures(images), labels)}, folder)


FORMS = {
    "pair with a column": lambda x, y, _: (x, y[:, None]),
    "one-hot, no channel axis": lambda x, y, _: (x[..., 0], np.eye(10)[y]),
    "unbatched": lambda x, y, _: slices((x, y)),
    "batched triples": lambda x, y, _: slices((x, y, np.ones(len(y)))).batch(28),
    "dicts": lambda x, y, _: slices({"image": x, "label": y, "id": y}),
    "endless and shuffled": lambda x, y, _: slices((x, y)).shuffle(400).repeat().batch(32),
    "sorted by class": lambda x, y, _: slices((x[np.argsort(y)], np.sort(y))).batch(32),
    "with copies": lambda x, y, _: (np.concatenate([x, x]), np.concatenate([y, y])),
    "PyDataset": lambda x, y, _: Batches(x, y),
    "npz": npz,
    "TFRecords": tfrecords,
    "TFDS": stored_in_tfds,
}


@pytest.fixture(scope="module")
def classifier(model):
    return kad.Classifier(model)


@pytest.fixture(scope="module")
def plain(classifier, data):
    return read(classifier, tuple(part[:400] for part in data["fit"]), 1000)


def assert_same(found, expected):
    (rows, others) = (np.argsort(fingerprints(forms.pictures(each.images))) for each in (found, expected))
    assert found.spec == expected.spec
    np.testing.assert_allclose(found.images[rows], expected.images[others], atol=1e-6)
    assert np.array_equal(found.labels[rows], expected.labels[others])


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_same_images(classifier, plain, name, tmp_path, monkeypatch):
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path))
    assert_same(read(classifier, FORMS[name](plain.images, plain.labels, tmp_path), 1000), plain)


def test_a_folder_gives_the_same_images_and_keeps_its_names(classifier, plain, folder):
    found = read(classifier, kad.Folder(folder, NAMES), 1000)
    assert_same(found, plain)
    assert found.class_names == tuple(NAMES)
    with pytest.raises(ValueError, match="label order"):
        read(classifier, kad.Folder(folder, NAMES[1:] + NAMES[:1]), 1000)


def test_two_classes_that_trade_places_are_found_and_the_order_is_suggested(classifier, folder):
    with pytest.raises(ValueError, match="label order") as caught:
        read(classifier, kad.Folder(folder, [*NAMES[:6], NAMES[7], NAMES[6], *NAMES[8:]]), 1000)
    assert shlex.split(str(caught.value).partition("seems to be: ")[2]) == NAMES


def test_a_classifier_that_merges_classes_is_not_taken_for_a_wrong_order(model, plain):
    merge = keras.layers.Dense(
        10, use_bias=False, kernel_initializer=keras.initializers.Constant(np.eye(10)[[1, 1, 3, 3, 5, 5, 6, 7, 8, 9]])
    )
    assert len(read(kad.Classifier(forms.stack(model, merge)), (plain.images, plain.labels), 1000)) == 400


def test_pictures_get_the_scaling_that_suits_the_model(model, folder):
    wide = kad.Classifier(forms.stack(keras.layers.Rescaling(1 / 255), model))
    assert read(wide, kad.Folder(folder, NAMES), 1000).spec.bounds == ((0,), (255,))


def test_without_labels_the_models_answers_stand_in(classifier, plain):
    found = read(classifier, plain.images, 1000)
    assert np.array_equal(found.labels, classifier.predict(found.images).argmax(1))


def test_a_small_sample_of_a_sorted_stream_covers_the_classes(classifier, data):
    found = read(classifier, FORMS["sorted by class"](*data["test"], None), 100)
    assert len(found) == 100 and len(set(found.labels)) == 10


@pytest.mark.parametrize(
    ("save", "stored"),
    [(np.savez, np.float64), (np.savez_compressed, lambda x: x.astype(">f4")), (np.savez, np.asfortranarray)],
)
def test_an_npz_is_read_in_parts_that_keep_their_labels(classifier, plain, save, stored, tmp_path, monkeypatch):
    monkeypatch.setattr(kad.data.sources, "BATCH_BYTES", 150_000)
    save(tmp_path / "digits.npz", images=stored(plain.images), labels=plain.labels)
    assert_same(read(classifier, tmp_path / "digits.npz", 1000), plain)


def test_an_npz_that_is_damaged_or_holds_no_images_is_named(classifier, plain, tmp_path):
    np.savez(path := tmp_path / "digits.npz", images=plain.images)
    path.write_bytes(path.read_bytes()[:5000] + b"flipped" + path.read_bytes()[5007:])
    with pytest.raises(ValueError, match="damaged"):
        read(classifier, path, 1000)
    np.savez(path, images=np.array([plain.images[0], None], object))
    with pytest.raises(ValueError, match="Expected an array of images"):
        read(classifier, path, 1000)


def test_the_memory_limit_is_named_where_it_leaves_too_few_images(model, data, monkeypatch):
    monkeypatch.setattr(kad.classifier.reading, "MAX_BYTES", 1 << 20)
    with pytest.raises(ValueError, match=r"needs 1049 images, and only 334 .* limit of 1 MiB"):
        kad.fit_detectors(model, data["fit"], fpr=0.001)


@settings(deadline=None, derandomize=True, max_examples=40)
@given(st.lists(st.integers(0, 255), min_size=1, max_size=150), st.integers(3, 40), st.randoms())
def test_a_sample_is_distinct_keeps_its_labels_and_ignores_the_order(values, limit, random):
    def sampled(values):
        batches = [(np.full((1, 2, 2), value, np.uint8), np.array([value % 3])) for value in values]
        return kad.data.sample(kad.data.Source(lambda: iter(batches)), limit, 0, 10**6)

    images, labels = sampled(values)
    assert len(images) == len(set(images[:, 0, 0])) == min(limit, len(set(values)))
    assert np.array_equal(images[:, 0, 0] % 3, labels) and set(labels) == {value % 3 for value in values}
    assert np.array_equal(images, sampled(random.sample(values, len(values))).images)


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return io.BytesIO(file.getvalue())


GREY = np.uint8(np.add.outer(np.arange(20) * 9, np.arange(30) * 2))


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        ("L", "PNG"),
        ("P", "PNG"),
        ("RGBA", "PNG"),
        ("LA", "PNG"),
        ("CMYK", "TIFF"),
        ("CMYK", "JPEG"),
        ("RGB", "BMP"),
        ("RGB", "WEBP"),
    ],
)
def test_each_kind_of_picture_reads_the_same(mode, kind):
    found = pictures.read(
        encoded(Image.fromarray(GREY).convert(mode), kind, quality=100, lossless=True)
        if kind != "TIFF"
        else encoded(Image.fromarray(GREY).convert(mode), kind)
    )
    assert np.abs(found.astype(int) - GREY[..., None]).max() <= 2 and found.shape == (20, 30, 3)


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_16_bits_are_scaled_not_clipped(kind):
    assert np.array_equal(pictures.read(encoded(Image.fromarray(np.uint16(GREY) * 257), kind))[..., 0], GREY)
