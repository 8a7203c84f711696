"""Guards, exports and data as files: at URIs, behind links, damaged, on a full disk, and from earlier releases."""

import contextlib
import json
import resource
import shutil
import stat
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.io import gfile

import keras_advdetect as kad
from keras_advdetect import digits, files
from keras_advdetect.cli import main
from keras_advdetect.data import npz, records

SAVED = Path(__file__).parent / "saved"
THEN = dict(np.load(SAVED / "format-1.npz"))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """300 digits as the format-1 guard takes them: 8x8 pixels from 0 to 255."""
    images, labels = (part[-300:] for part in digits.load())
    images = np.uint8(255 * images[:, 2:26, 2:26].reshape(-1, 8, 3, 8, 3, 1).mean((2, 4)))
    np.savez(path := tmp_path_factory.mktemp("data") / "small.npz", images=images, labels=labels)
    return path


@pytest.fixture(scope="module")
def old():
    return kad.guard.load(SAVED / "format-1.keras")


@pytest.fixture
def fails(capsys, old, monkeypatch):
    """Runs a command that must exit with 2 and one line, and returns that line. `old.keras` is already loaded."""
    load = kad.guard.load
    monkeypatch.setattr("keras_advdetect.cli.common.load", lambda path: old if path.name == "old.keras" else load(path))

    def run(*words):
        status, (out, err) = main([*map(str, words), "--quiet"]), capsys.readouterr()
        assert (status, out, err.count("\n")) == (2, "", 1), err
        return err

    return run


@contextlib.contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def flipped(content, position):
    return content[:position] + bytes([content[position] ^ 0xFF]) + content[position + 1 :]


def test_a_format_1_guard_is_calibrated_in_place_saved_and_exported_to_uris(small, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path(shutil.copy(SAVED / "format-1.keras", "v1.keras")).chmod(0o600)
    Path("current.keras").symlink_to("v1.keras")
    assert main(["calibrate", "current.keras", str(small), "--json", "--quiet"]) == 0
    assert not {"fitted_on", "calibrated_on", "traffic"} & set(json.loads(capsys.readouterr().out))
    assert Path("current.keras").is_symlink() and stat.S_IMODE(Path("v1.keras").stat().st_mode) == 0o600

    guard = kad.guard.load("v1.keras")
    assert guard.card.fpr == 0.05 and len(guard.card.fitted_on) == 390 and len(guard.card.calibrated_on) > 290
    assert guard.inspect(np.load(small)["images"])["is_adversarial"].mean() == pytest.approx(0.05, abs=0.01)
    now = guard.inspect(THEN["images"])
    np.testing.assert_allclose(now["detector_scores"], THEN["detector_scores"], atol=1e-3)

    guard.save("ram://guards/guard.keras")
    with pytest.raises(FileExistsError):
        guard.save("ram://guards/guard.keras", overwrite=False)
    gfile.makedirs("ram://models/guard/7")
    assert main(["export", "ram://guards/guard.keras", "ram://models/guard", "--quiet"]) == 0
    assert capsys.readouterr().out == "ram://models/guard/8\n"
    served = tf.saved_model.load("ram://models/guard/8").signatures["serving_default"](images=THEN["images"])
    assert np.array_equal(served["is_adversarial"], now["is_adversarial"])
    card = gfile.GFile("ram://models/guard/8/assets.extra/card.json").read()
    assert guard.card.calibrated_on[0] not in card and str(guard.card.fitted_on[0]) not in card
    assert gfile.listdir("ram://guards") == ["guard.keras"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["current.keras", "v1.keras"]


def test_a_format_1_export_is_served(tmp_path):
    # Exported by 0.2.0 from format-1.keras, with its large weights rounded so that the archive is small.
    shutil.unpack_archive(SAVED / "format-1-export.tar.xz", tmp_path)
    with kad.serving.Server(tmp_path, port=0) as server, kad.serving.Client(server.address) as client:
        now = client.predict(THEN["images"])
    assert np.array_equal(now["class_id"], THEN["class_id"])
    assert np.array_equal(now["is_adversarial"], THEN["is_adversarial"])


def test_format_1_examples_open_and_their_exact_hashes_still_match():
    examples = kad.Examples.load(SAVED / "format-1-examples.npz")
    assert examples.attacks == ("FGSM",) and examples.perturbations.shape == (24, 8, 8, 1)
    assert np.abs(examples.perturbations).max() == pytest.approx(0.2, abs=0.003)
    assert examples.clean.distinct(examples.fingerprints.tolist()).left_out.fitting == 24


@pytest.mark.parametrize(
    ("path", "uri"),
    [
        (Path("ram://a/b"), "ram://a/b"),
        (Path("file:///tmp/a"), "file:///tmp/a"),
        ("models/a:/b", None),
        ("c:/models", None),
    ],
)
def test_a_uri_survives_pathlib(path, uri):
    assert files.as_uri(path) == uri


def test_a_uri_that_tensorflow_cannot_use_is_an_error_and_writes_nothing(old, fails, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "no file system for nowhere://models" in fails("export", "old.keras", "nowhere://models")
    assert "ram://missing.keras does not exist" in fails("export", "ram://missing.keras", "models")
    with pytest.raises(OSError, match="no file system"):
        old.save("nowhere://models/guard.keras")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "damage",
    [lambda whole: whole[:-1000], lambda whole: flipped(whole, 500), lambda whole: flipped(whole, len(whole) // 2)],
    ids=["cut", "config", "weights"],
)
def test_a_damaged_guard_is_named(fails, tmp_path, damage):
    (tmp_path / "guard.keras").write_bytes(damage((SAVED / "format-1.keras").read_bytes()))
    assert "guard.keras is " in fails("export", tmp_path / "guard.keras", tmp_path / "models")


def test_a_file_of_keras_2_is_named(fails, tmp_path):
    with zipfile.ZipFile(tmp_path / "model.keras", "w") as archive:
        archive.writestr("metadata.json", json.dumps({"keras_version": "2.15.0"}))
        config = {"module": "keras.src.engine.functional", "class_name": "Functional", "config": {}}
        archive.writestr("config.json", json.dumps(config))
    assert "saved by Keras 2" in fails("export", tmp_path / "model.keras", tmp_path / "models")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_with_any_byte_damaged_is_refused_by_name_or_read_right(save, tmp_path):
    images, labels = np.arange(6 * 16, dtype=np.uint8).reshape(6, 4, 4), np.arange(6)
    save(path := tmp_path / "data.npz", images=images, labels=labels)
    whole = path.read_bytes()
    for position in range(len(whole)):
        path.write_bytes(flipped(whole, position))
        try:
            stored = npz.Images(str(path), "test")
            assert np.array_equal(np.concatenate(list(stored.parts(4))), images)
            assert stored.labels is None or np.array_equal(stored.labels, labels)
        except (ValueError, OSError) as error:
            assert "data.npz" in str(error), position


def test_damaged_data_is_named(fails, small, tmp_path):
    with zipfile.ZipFile(small) as whole, zipfile.ZipFile(tmp_path / "cut.npz", "w") as cut:
        cut.writestr("images.npy", whole.read("images.npy")[:-64])
    assert "cut.npz is damaged" in fails("evaluate", "old.keras", tmp_path / "cut.npz")

    with tf.io.TFRecordWriter(str(path := tmp_path / "cut.tfrecord")) as writer:
        for image in np.load(small)["images"][:5]:
            writer.write(records.write(image, 0))
    path.write_bytes(path.read_bytes()[:-20])
    assert "record" in fails("evaluate", "old.keras", path)


def test_a_full_disk_is_named_and_keeps_the_old_file(old, fails, tmp_path):
    (path := tmp_path / "guard.keras").write_text("the last good one")
    with full_disk():
        with pytest.raises(OSError, match="guard.keras"):
            old.save(path)
        assert "File too large" in fails("export", "old.keras", tmp_path / "models")
    assert path.read_text() == "the last good one"
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["guard.keras", "models"]


def test_an_unforeseen_error_is_not_taken_for_a_failed_gate(fails, monkeypatch):
    monkeypatch.setattr(kad, "export", lambda *args, **kwargs: {}["no\nsuch key"])
    assert "KeyError" in fails("export", "old.keras", "models")
