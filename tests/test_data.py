import dataclasses
import os
import shlex
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import keras_advdetect as kad
from keras_advdetect.data import Described, Preprocessing, fingerprints, pictures, records
from keras_advdetect.loading import read
from tests import forms
from tests.conftest import NAMES
from tests.picture_files import saved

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


def as_files(images, labels, folder):
    """Names that are not in order of class, and the labels."""
    files = [str(folder / f"{row} é.png") for row in range(len(images))]
    for file, picture in zip(files, forms.pictures(images), strict=True):
        Image.fromarray(picture[..., 0]).save(file)
    return files, labels


def as_csv(images, labels, folder):
    lines = [f"{Path(file).name};{label:.1f};" for file, label in zip(*as_files(images, labels, folder), strict=True)]
    (folder / "list.csv").write_text("\r\n".join(["File name;Label;Notes", *lines, ";;"]), "utf-8-sig")
    return folder / "list.csv"


def as_frame(images, labels, folder):
    import pandas

    files, _ = as_files(images, labels, folder)
    return pandas.DataFrame({"filename": files, "class": [f"digit {label}" for label in labels]})[::-1]


def hugging_face(images, labels, folder):
    import datasets

    ds = datasets.Dataset.from_dict({"img": as_files(images, labels, folder)[0], "label": labels})
    return ds.cast_column("img", datasets.Image()).cast_column("label", datasets.ClassLabel(names=NAMES))


def transformed(ds):
    return ds.with_transform(
        lambda rows: {
            "pixel_values": [np.float32(each)[..., None] / 255 for each in rows["img"]],
            "labels": rows["label"],
        }
    )


FORMS = {
    "dicts of inputs and of labels": lambda x, y, _: slices(({"pixels": x}, {"digit": y})).batch(32),
    "dict labels, unbatched": lambda x, y, _: slices((x, {"label": y, "weight": y})),
    "file names and labels": as_files,
    "a stream of file names": lambda *data: slices(as_files(*data)).batch(32),
    "a stream of files": lambda *data: slices(as_files(*data)).map(lambda file, y: (tf.io.read_file(file), y)),
    "CSV": as_csv,
    "DataFrame": as_frame,
    "columns of a DataFrame": lambda *data: tuple(column for _, column in as_frame(*data).items()),
    "Hugging Face": hugging_face,
    "Hugging Face, streamed": lambda *data: hugging_face(*data).to_iterable_dataset(),
    "Hugging Face, transformed": lambda *data: transformed(hugging_face(*data)),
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
    few = plain[:100]
    assert_same(read(classifier, FORMS[name](few.images, few.labels, tmp_path), 1000), few)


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


def test_a_model_that_takes_blue_first_gets_it_by_every_route(model, plain, tmp_path):
    blue = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant([[1 / 255], [0], [0]]))
    images = forms.pictures(plain.images[:100]) * np.uint8([0, 0, 1])
    files = [saved(Image.fromarray(image), "PNG") for image in images]
    found = read(kad.Classifier(forms.stack(blue, model, shape=(28, 28, 3))), (files, plain.labels[:100]), 100)
    assert (found.spec.bgr, found.spec.bounds) == (True, ((0,), (255,)))
    assert found.images[..., 0].max() == 255 and not found.images[..., 1:].any()
    np.testing.assert_allclose(pictures.model_input(found.files[7], found.spec), found.images[7])
    np.testing.assert_allclose(255 * pictures.full_size(found.files[7], found.spec), found.images[7])
    assert np.array_equal(found.spec.to_pictures(found.images[7:8])[0], pictures.decode(found.files[7]))


@pytest.mark.parametrize(("top", "bounds"), [(4095, None), (4095, (0, 4095)), (1, None), (4095 / 65_535, None)])
def test_12_bit_files_keep_their_levels_however_the_model_scales_them(model, plain, top, bounds):
    noise = np.random.default_rng(0).integers(16, size=plain.images[:100].shape)
    values = np.uint16(plain.images[:100] * 4080 + noise)
    files = [tf.io.encode_png(each).numpy() for each in values]
    # The digit classifier does well on almost any scale. These layers make it fail on a wrong one.
    too_bright = keras.layers.Lambda(lambda x: x * keras.ops.cast(keras.ops.max(x) < 1, "float32"))
    scale = [keras.layers.Rescaling(1 / top, -0.1), keras.layers.ReLU(), too_bright]
    found = read(kad.Classifier(forms.stack(*scale, model), bounds=bounds), (files, plain.labels[:100]), 100)
    assert found.spec.preprocessing.white_level == 4095
    np.testing.assert_allclose(found.images[0] / top * 4095, values[files.index(found.files[0])], atol=0.05)


def test_files_are_read_with_the_declared_preprocessing_and_scaling_attacks_are_left_out(classifier, plain, caplog):
    wide = np.pad(forms.pictures(plain.images[:60, ..., 0]), [(0, 0), (0, 0), (14, 14)], constant_values=200)
    large = wide.repeat(5, 1).repeat(5, 2)
    large[0, 2::5, 2::5] = 255 - large[0, 2::5, 2::5]
    files, preprocessing = [saved(Image.fromarray(each), "PNG") for each in large], Preprocessing("crop", "nearest")
    found = read(classifier, Described((files, plain.labels[:60]), preprocessing), 100)
    assert found.spec.preprocessing == preprocessing and "Left out 1 " in caplog.text
    assert_same(dataclasses.replace(found, spec=plain.spec), plain[1:60])
    assert_same(read(classifier, (files, plain.labels[:60]), 100, spec=found.spec), found)


def test_a_model_of_any_size_gets_the_pictures_at_their_own(model, folder):
    anything = forms.stack(keras.layers.CenterCrop(28, 28), model, shape=(None, None, 1))
    assert read(kad.Classifier(anything), kad.Folder(folder, NAMES), 50).spec.shape == (28, 28, 1)


def test_a_folder_name_that_is_not_utf_8_becomes_text(classifier, folder, tmp_path):
    shutil.copytree(folder, tmp_path / "copy")
    (tmp_path / "copy/n9").rename(tmp_path / "copy" / (odd := os.fsdecode(b"n\xe9uf")))
    found = read(classifier, kad.Folder(tmp_path / "copy", [*NAMES[:9], odd]), 100)
    assert found.class_names[9].encode() == rb"n\udce9uf"
    assert_same(read(classifier, tmp_path / "copy", 100, class_names=found.class_names), found)


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_a_cut_tfrecord_is_named(classifier, plain, compression, tmp_path):
    path = tmp_path / ("digits.tfrecord.gz" if compression else "digits.tfrecord")
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in map(records.write, plain.images, plain.labels):
            writer.write(record)
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(ValueError, match=f"{path.name} is cut short"):
        read(classifier, path, 1000)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png,1\nb.png,2", "must name its columns"),
        ("path,breed\na.png,1", "must name its columns"),
        ("path,label\na.png,1\nb.png,", "line 3"),
        ("path,label\na.png,1", "a.png: the picture cannot be read: No such file"),
    ],
)
def test_a_mistake_in_a_csv_file_is_named(classifier, text, message, tmp_path):
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read(classifier, tmp_path / "list.csv", 10)


def test_an_augmenting_stream_gives_each_image_once(classifier, plain):
    ds = slices((plain.images, plain.labels)).repeat().map(lambda x, y: (x * tf.random.uniform((), 0.9, 1), y))
    assert len(read(classifier, ds.batch(50), 1000)) == 400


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
    monkeypatch.setattr(kad.loading.reading, "MAX_BYTES", 1 << 20)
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
