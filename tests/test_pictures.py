import csv
import dataclasses
import io
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

import keras_advdetect as kad
from benchmarks.scaling import hidden_in
from keras_advdetect.cli import main
from keras_advdetect.data import InputSpec, Preprocessing, pictures
from tests import picture_files as table
from tests.picture_files import saved
from tests.test_decoding import SIZE, example, graph_of, spec_of

NOISE = np.random.default_rng(0).integers(256, size=(19, 23, 3), dtype=np.uint8)
# Smooth enough that Pillow, which rounds and clips between its two passes, stays within a level or two.
SCENES = [Image.fromarray(NOISE // 2 + 64).resize(size, Image.BICUBIC) for size in ((91, 64), (50, 133), (13, 17))]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    root = tmp_path_factory.mktemp("scenes")
    for index, scene in enumerate(SCENES):
        scene.save(root / f"{index}.png")
    return root


@pytest.mark.parametrize(
    ("resize", "interpolation"),
    [
        *((resize, kernel) for resize in ("stretch", "crop", "pad") for kernel in ("bilinear", "nearest", "area")),
        *(("stretch", kernel) for kernel in ("bicubic", "lanczos3", "lanczos5", "gaussian", "mitchellcubic")),
    ],
)
def test_without_antialiasing_the_pixels_are_those_of_image_dataset_from_directory(scenes, resize, interpolation):
    options = {"crop_to_aspect_ratio": resize == "crop", "pad_to_aspect_ratio": resize == "pad", "shuffle": False}
    (expected,) = keras.utils.image_dataset_from_directory(
        scenes, None, image_size=SIZE, interpolation=interpolation, verbose=False, **options
    )
    preprocessing = Preprocessing(resize, interpolation, antialias=False)
    found = [preprocessing.apply(np.asarray(scene)[None], SIZE)[0] for scene in SCENES]
    np.testing.assert_allclose(found, expected, atol=0.1)


@pytest.mark.parametrize("resize", ["stretch", "crop"])
@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"])
def test_with_antialiasing_the_pixels_are_those_of_load_img(scenes, resize, interpolation):
    for file in scenes.iterdir():
        expected = keras.utils.load_img(file, "rgb", SIZE, interpolation, keep_aspect_ratio=resize == "crop")
        found = Preprocessing(resize, interpolation).apply(pictures.decode(file)[None], SIZE)[0]
        np.testing.assert_allclose(found, expected, atol=1.3)


@pytest.mark.parametrize("antialias", [True, False])
def test_resize_then_crop_gives_the_centre_of_the_resized_picture(antialias):
    for scene, resized, (top, left) in ((SCENES[0], (32, 45), (4, 12)), (SCENES[1], (85, 32), (30, 6))):
        for resize, size, (y, x) in (("crop", resized, (top, left)), ("stretch", (32, 32), (4, 6))):
            expected = tf.image.resize(np.asarray(scene), size, antialias=antialias)[y : y + 24, x : x + 20]
            found = Preprocessing(resize, antialias=antialias, resize_to=32).apply(np.asarray(scene)[None], SIZE)
            np.testing.assert_allclose(found[0], expected, atol=0.01)


def test_the_default_is_an_antialiased_stretch():
    expected = tf.image.resize(np.asarray(SCENES[0]), SIZE, antialias=True)
    np.testing.assert_allclose(pictures.model_input(saved(SCENES[0], "PNG"), spec_of()), expected, atol=0.501)


@pytest.mark.parametrize("options", [("stretch",), ("crop", "nearest", False), ("pad", "area"), ("crop", "bicubic")])
def test_the_resize_has_its_true_gradient(options):
    images, direction = np.random.default_rng(0).random((2, 1, 41, 57, 3), np.float32)
    images, resize = tf.constant(images), lambda x: tf.reduce_sum(Preprocessing(*options).apply(x, SIZE) ** 2)
    with tf.GradientTape() as tape:
        tape.watch(images)
        total = resize(images)
    slope = float(resize(images + direction) - resize(images - direction)) / 2
    assert np.sum(tf.convert_to_tensor(tape.gradient(total, images)) * direction) == pytest.approx(slope, rel=1e-3)


@pytest.mark.parametrize("options", [{"resize": "pad"}, {"resize": "crop"}, {"resize": "crop", "resize_to": 256}])
@pytest.mark.parametrize("size", [(pictures.MAX_SIDE, 1), (1, pictures.MAX_SIDE)])
def test_the_thinnest_pictures_are_resized(options, size):
    found = pictures.model_input(saved(Image.new("L", size, 200), "PNG"), spec_of((224, 224), **options))
    assert found.max() == 200


def test_preprocessing_survives_json_and_an_old_spec_gets_the_default():
    spec = spec_of(resize="crop", background="red", resize_to=32, white_level=4095)
    fields = json.loads(json.dumps(dataclasses.asdict(spec)))
    assert InputSpec(**fields) == spec and hash(InputSpec(**fields)) == hash(spec)
    del fields["preprocessing"]
    assert InputSpec(**fields) == spec_of()


@pytest.mark.parametrize(
    "options",
    [{"resize": "fit"}, {"interpolation": "cubic"}, {"antialias": "no"}, {"background": 0.5}, {"resize_to": 0}],
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Preprocessing(**options)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_each_file_is_read_upright_and_on_the_background():
    for name, file in {**table.COMMON, **table.RARE}.items():
        # Pillow clips 16-bit grey, so there the picture that was saved is the reference.
        picture = table.DIGIT if name in ("16-bit grey PNG", "16-bit TIFF") else Image.open(io.BytesIO(file))
        picture = ImageOps.exif_transpose(picture).convert("RGBA")
        expected = Image.alpha_composite(Image.new("RGBA", picture.size, (255, 128, 0)), picture).convert("RGB")
        spec = spec_of(np.shape(expected), background=(255, 128, 0))
        np.testing.assert_allclose(pictures.model_input(file, spec), expected, atol=0.51, err_msg=name)


@settings(deadline=None, derandomize=True, max_examples=150)
@given(st.sampled_from(sorted(table.COMMON)), st.integers(0, 400), st.binary(min_size=1, max_size=3))
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_gives_an_image_or_a_reason(name, at, part):
    try:
        image = pictures.model_input(table.spliced(table.COMMON[name], at, part), spec_of())
    except ValueError as error:
        assert str(error).startswith(("the ", "only "))
    else:
        assert image.shape == (*SIZE, 3) and 0 <= image.min() <= image.max() <= 255


def test_black_on_transparent_is_seen_as_a_person_sees_it():
    file = saved(Image.merge("LA", [Image.new("L", table.DIGIT.size), table.DIGIT]), "PNG")
    assert np.array_equal(pictures.model_input(file, spec_of((38, 45))).round(), 255 - np.asarray(table.DIGIT))


@pytest.mark.parametrize("channels", [1, 3])
def test_12_bit_values_reach_the_model_as_they_are(channels):
    values = np.random.default_rng(0).integers(4096, size=(*SIZE, channels), dtype=np.uint16)
    file, spec = tf.io.encode_png(values).numpy(), spec_of(values.shape, (0, 4095))
    np.testing.assert_allclose(pictures.model_input(file, spec), values, atol=0.05)
    with pytest.raises(ValueError, match="white_level"):
        pictures.model_input(tf.io.encode_png(values + 1000).numpy(), spec)


def test_a_scaling_attack_is_flagged_and_sharp_texture_is_not():
    spec = spec_of(antialias=False, white_level=4095)
    cover, hidden = np.asarray(SCENES[0].resize((400, 300))), np.asarray(table.COLOUR.resize(SIZE[::-1]))
    attacked = hidden_in(cover, hidden, spec.preprocessing)
    assert np.abs(spec.preprocessing.apply(attacked[None], SIZE)[0] - hidden).max() < 1
    assert np.mean(attacked != cover) < 0.02

    noise = np.random.default_rng(0).integers(256, size=(300, 400, 3), dtype=np.uint8)
    files = [saved(Image.fromarray(each), "PNG") for each in (attacked, cover, noise)]
    files += [table.deep(attacked, 4095), table.deep(cover, 4095), table.deep(cover, 8191)]
    found = graph_of(spec)([example(file) for file in files])
    assert list(found) == [1, 2, 4]
    for row, image in found.items():
        np.testing.assert_allclose(image, pictures.model_input(files[row], spec), atol=1e-4)
    for row in (0, 3):
        with pytest.raises(pictures.ScalingAttack):
            pictures.model_input(files[row], spec)
    # An antialiased resize shows the cover, so there is nothing to flag.
    assert np.abs(pictures.model_input(files[0], spec_of()) - pictures.model_input(files[1], spec_of())).max() < 8


@pytest.mark.filterwarnings("ignore")
def test_scan_the_client_the_server_and_the_export_give_one_answer(guard, exported, tmp_path):
    names, files = list(table.ALL), list(table.ALL.values())
    paths = [tmp_path / "uploads" / f"{row:03}.png" for row in range(len(files))]
    paths[0].parent.mkdir()
    for path, file in zip(paths, files, strict=True):
        path.write_bytes(file)
    guard.save(tmp_path / "guard.keras")
    assert main(["scan", str(tmp_path / "guard.keras"), str(paths[0].parent), "-o", str(tmp_path / "out.csv")]) == 0
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text("utf-8").splitlines()))
    for name, row in zip(names, rows, strict=True):
        assert table.BAD[name][1] in row["error"] if name in table.BAD else not row["error"], name
    expected = {
        "class_id": np.array([int(row["class_id"] or -1) for row in rows]),
        "is_adversarial": np.array([row["is_adversarial"] == "True" for row in rows]),
        "reconstruction_error": np.array([float(row["reconstruction_error"] or 1e6) for row in rows]),
    }
    assert expected["is_adversarial"][-len(table.BAD) :].all()

    def check(found, count):
        for key, values in expected.items():
            np.testing.assert_allclose(np.float64(found[key][:count]), np.float64(values[:count]), rtol=1e-3)
        assert np.all(found["is_adversarial"][count:]) and np.all(found["class_id"][count:] == -1)

    with kad.serving.Server(exported, port=0) as server, kad.serving.Client(server.address) as client:
        assert client.input_spec == guard.card.pixels
        for form in (paths, files, [io.BytesIO(file) for file in files]):
            check(client.predict(form), len(files))
        with paths[0].open("rb") as upload:
            details = client.predict(upload, details=True)
        assert details["likely_class"].tolist() == [int(rows[0]["likely_class"])]
        assert details["score"] == pytest.approx(float(rows[0]["score"]), abs=0.01)
        assert client.predict(b"")["is_adversarial"].tolist() == [True] and not client.predict([])["class_id"].size
        with pytest.raises(FileNotFoundError):
            client.predict(tmp_path / "missing.png")
    served = tf.saved_model.load(str(exported / "1")).signatures
    check(served["pictures"](tf.constant(files)), len(table.COMMON))
    check(served["examples"](tf.constant([example(file) for file in files])), len(table.COMMON))
