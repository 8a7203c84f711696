import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image, ImageOps

import keras_advdetect as kad
from keras_advdetect.cli import main
from keras_advdetect.cli.check import compare
from tests import forms, picture_files
from tests.conftest import NAMES


def run(capsys, *words):
    status = main([*map(str, words), "--json"])
    out, err = capsys.readouterr()
    return status, json.loads(out) if out else err


@pytest.fixture(scope="module")
def files(model, folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("cli")
    model.save(root / "model.keras")
    words = ["fit", root / "model.keras", folder, "-o", root / "guard.keras", "--fpr", "2%", "--detectors", "fast"]
    # In a fresh process, where Keras has not yet handed out the names that the saved layers have.
    words += ["--seed", "0", "--resize", "crop", "--background", "black", "--class-names", *NAMES]
    with (root / "fit.log").open("w") as log:
        subprocess.run([sys.executable, "-m", "keras_advdetect_launcher", *words], stderr=log, check=True)
    return root / "model.keras", root / "guard.keras"


def scanned(capsys, guard, folder, output):
    status, facts = run(capsys, "scan", guard, folder, "--output", output)
    assert status == 0
    with output.open(encoding="utf-8", newline="") as file:
        return facts, list(csv.DictReader(file))


def test_scan_treats_files_as_fitting_did_and_goes_on_past_bad_ones(files, folder, data, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "mixed"))
    (tmp_path / "mixed/.DS_Store").write_bytes(b"\0")
    (tmp_path / "mixed/cut.PNG").write_bytes(next((folder / "n3").iterdir()).read_bytes()[:60])
    Path("huge.png").write_bytes(picture_files.BAD["too many pixels"][0])
    facts, rows = scanned(capsys, files[1], ".", tmp_path / "out.csv")
    assert (facts["pictures"], facts["unreadable"]) == (402, 2)
    assert [(row["is_adversarial"], bool(row["error"])) for row in rows[:2]] == [("True", True)] * 2
    assert "64,000,000 pixels" in rows[1]["error"]
    texts = [row[key] for row in rows for key in ("path", "class_name", "error")]
    assert "'=1+1" in texts and not [cell for cell in texts if cell.startswith(("=", "+", "-", "@"))]

    order = [int(row["path"].rpartition("/")[2].removesuffix(".png")) for row in rows[2:]]
    expected = keras.saving.load_model(files[1]).inspect(data["fit"][0][order])
    assert [int(row["class_id"]) for row in rows[2:]] == expected["class_id"].tolist()
    np.testing.assert_allclose(
        [float(row["reconstruction_error"]) for row in rows[2:]], expected["reconstruction_error"], 1e-4
    )


def test_scan_judges_by_content_and_counts_what_it_passes_over(files, tmp_path, capsys):
    (uploads := tmp_path / "uploads").mkdir()
    contents = {"a": "JPEG", "b.jpg.download": "PNG", "c.avif": "AVIF", "d.txt": "lossy WebP", "e.bin": "HEIC"}
    for name, kind in {**contents, "notes.txt": "text", ".a.png": "text"}.items():
        (uploads / name).write_bytes(picture_files.ALL[kind])
    os.mkfifo(uploads / "pipe.png")
    facts, rows = scanned(capsys, files[1], uploads, tmp_path / "out.csv")
    assert [Path(row["path"]).name for row in rows] == list(contents)
    assert (facts["pictures"], facts["unreadable"], facts["passed_over"]) == (5, 1, 3)
    assert len({row["class_id"] for row in rows[:4]}) == 1 and "heif-convert" in rows[4]["error"]
    assert all((float(row["score"]) > 0) == (row["is_adversarial"] == "True") for row in rows)


def test_fit_stores_the_preprocessing_and_ends_with_a_summary(files, data, tmp_path, capsys):
    guard, summary = kad.guard.load(files[1]), files[1].with_name("fit.log").read_text()
    assert guard.card.pixels.preprocessing == kad.Preprocessing("crop", background=0) and guard.card.accuracy > 0.9
    for fact in ("28 x 28 x 1 in [0, 1]", "crop, bilinear", f"{guard.card.accuracy:.1%}", "260 images to fit on"):
        assert fact in summary
    name, detected, total = min(guard.card.held_out_detection, key=lambda each: each[1] / each[2])
    assert f"{name} {detected} of {total}" in summary and "held-out attacks" in summary

    # A white digit on nothing, in a frame: it needs both the black background and the crop.
    image = data["test"][0][:1]
    opacity = np.pad(forms.pictures(image[0, ..., 0]), [(0, 0), (20, 20)], constant_values=255)
    Image.fromarray(np.dstack([np.full_like(opacity, 255), opacity])).save(tmp_path / "digit.png")
    _, (row,) = scanned(capsys, files[1], tmp_path / "digit.png", tmp_path / "out.csv")
    expected = guard.inspect(image)
    assert float(row["score"]) == pytest.approx(expected["score"][0], abs=0.01)
    assert int(row["likely_class"]) == expected["likely_class"][0]


def test_attacked_pictures_are_caught(files, folder, tmp_path, capsys):
    _, made = run(capsys, "attack", files[1], folder, "--epsilon", "51/255", "--max-images", 40, "-o", tmp_path / "bad")
    facts, _ = scanned(capsys, files[1], tmp_path / "bad", tmp_path / "out.csv")
    assert made["misclassified"] > 30 and facts["pictures"] == 40 and facts["flagged"] > 35
    assert run(capsys, "attack", files[1], folder, "-o", tmp_path / "bad")[0] == 2


def test_files_are_attacked_at_their_own_size(files, data, tmp_path, capsys):
    for row, (image, label) in enumerate(zip(*(part[:8] for part in data["test"]), strict=True)):
        (tmp_path / "large" / NAMES[label]).mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(forms.pictures(image[..., 0])).resize((70, 70))
        ImageOps.expand(picture, (10, 0)).save(tmp_path / "large" / NAMES[label] / f"{row}.png")
    _, made = run(capsys, "attack", files[1], tmp_path / "large", "--epsilon", "51/255", "-o", tmp_path / "bad")
    _, rows = scanned(capsys, files[1], tmp_path / "bad", tmp_path / "out.csv")
    wrong = [NAMES[int(row["class_id"])] != Path(row["path"]).parent.name for row in rows]
    assert made["misclassified"] == sum(wrong) >= 6
    originals = np.array([Image.open(file) for file in (tmp_path / "large").rglob("*.png")], int)
    for row in rows:
        assert np.abs(originals - Image.open(row["path"])).max((1, 2)).min() <= 51


def test_calibrate_evaluate_and_export(files, data, tmp_path, capsys):
    np.savez(digits := tmp_path / "digits.npz", images=data["test"][0][:500], labels=data["test"][1][:500])
    guard = tmp_path / "loose.keras"
    assert run(capsys, "calibrate", files[1], digits, "--fpr", "0.2", "-o", guard)[1]["fpr"] == 0.2
    np.savez(digits, images=data["test"][0][500:1000], labels=data["test"][1][500:1000])
    limits = "--no-adaptive", "--max-images", 8, "--max-false-alarms", "5%"
    status, facts = run(capsys, "evaluate", guard, digits, *limits, "-o", tmp_path / "report.html")
    assert status == 1 and "False alarms" in facts["breaches"][0] and (tmp_path / "report.html").exists()
    assert run(capsys, "export", guard, tmp_path / "models") == (0, {"path": str(tmp_path / "models/1")})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("fit {model} nowhere/ -o {tmp}/g.keras", "not a folder"),
        ("fit {model} {tmp} -o {tmp}/g.keras", "empty"),
        ("fit {model} {tmp} -o {model}", "would replace"),
        ("fit {model} {tmp} -o {tmp}/g.h5", ".keras file"),
        ("scan {model} {tmp} -o {tmp}/out.csv", "no detectors"),
        ("scan {guard} {tmp} -o {tmp}/out.csv", "holds no pictures"),
        ("scan {guard} {tmp} -o {tmp}/out.csv --resize-to 20", "less than the model's size"),
        ("attack {model} {tmp} -o {tmp}/out --attack patch --epsilon 0.1", "It takes: area"),
        ("evaluate {guard} {tmp} -o {tmp}/report.txt", ".html or .json"),
        ("serve {tmp}", "no exported guard"),
    ],
)
def test_mistakes_are_named_and_write_nothing(files, tmp_path, capsys, words, message):
    status, error = run(capsys, *words.format(model=files[0], guard=files[1], tmp=tmp_path).split())
    assert status == 2 and message in error and not list(tmp_path.iterdir())


def test_a_mistake_is_one_line_with_no_tensorflow_noise(tmp_path, monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL", raising=False)
    (tmp_path / "guard.keras").write_text("not a model")
    command = [sys.executable, "-m", "keras_advdetect_launcher", "export", "guard.keras", "models"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (
        2,
        "keras-advdetect export: guard.keras is not a whole .keras file.\n",
    )


def test_a_reader_that_has_gone_gets_no_traceback(files, folder, tmp_path):
    words = ["-m", "keras_advdetect_launcher", "scan", files[1], folder / "n3", "-o", tmp_path / "out.csv", "--quiet"]
    with subprocess.Popen([sys.executable, *words], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as scan:
        scan.stdout.close()
        assert scan.stderr.read() == b"" and (tmp_path / "out.csv").exists()


def test_a_long_step_tells_a_log_how_far_it_is(files, data, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("keras_advdetect.progress.SILENCE", 0)
    np.savez(digits := tmp_path / "digits.npz", images=data["test"][0][:512], labels=data["test"][1][:512])
    main(["calibrate", str(files[1]), str(digits), "-o", str(tmp_path / "guard.keras")])
    assert "Calibrating:  50% 256/512" in capsys.readouterr().err


def test_the_demo_catches_attacks_over_grpc(capsys):
    status, facts = run(capsys, "demo")
    rates = {name: each["hits"] / each["total"] for name, each in facts["flagged"].items()}
    assert status == 0 and facts["accuracy"] > 0.93
    assert rates["clean digits"] < 0.03 and rates["PGD"] > 0.98


def test_check_times_the_job_and_compares_it_with_the_cpu(files, data, tmp_path, capsys):
    np.savez(tmp_path / "few.npz", images=data["test"][0][:400], labels=data["test"][1][:400])
    status, facts = run(capsys, "check", files[0], tmp_path / "few.npz")
    assert status == 0 and "CPU" in facts["device"] and len(facts["seconds"]) == 5
    assert [each["passed"] and each["total"] > 30 for each in facts["checks"]] == [True] * 4
    assert run(capsys, "check", files[0])[0] == 2


def test_check_fails_where_the_cpu_answers_otherwise():
    labels = np.zeros(200, int)
    here = {"class_id": np.r_[labels, np.ones(80, int)], "is_adversarial": np.arange(280) >= 200}
    cpu = {"class_id": np.r_[labels, np.ones(79, int), 0], "is_adversarial": np.arange(280) < 40}
    test = kad.data.ImageSet(labels, labels, None)
    assert [each.passed for each in compare(here, here, test, 40)] == [True] * 4
    assert [each.passed for each in compare(here, cpu, test, 40)] == [False] * 4
