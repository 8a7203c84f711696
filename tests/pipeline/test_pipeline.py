import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from ml_metadata import metadata_store, proto
from tfx import v1 as tfx

import keras_advdetect as kad
from keras_advdetect import digits
from keras_advdetect.data.duplicates import perceptual_hashes
from keras_advdetect.metrics import auroc
from keras_advdetect.tfx import classifier_components, storage

PIPELINES = Path(__file__).parents[2] / "pipelines"


def command(root, *options):
    return [
        sys.executable,
        PIPELINES / "local.py",
        "--root",
        root,
        "--max-images",
        "30",
        "--no-adaptive",
        "--attacked-images",
        "1100",
        *map(str, options),
    ]


def run(root, *options):
    result = subprocess.run(command(root, *options), capture_output=True, text=True)
    assert "Report: " in result.stdout, result.stderr[-5000:]
    return result


def ran(root):
    """The components that the last run did not take from the cache."""
    store = metadata_store.MetadataStore(proto.ConnectionConfig(sqlite={"filename_uri": str(root / "metadata.sqlite")}))
    last = max(store.get_contexts_by_type("pipeline_run"), key=lambda context: context.id)
    done = [each for each in store.get_executions_by_context(last.id) if each.last_known_state != each.CACHED]
    names = {kind.name.rpartition(".")[2] for kind in store.get_execution_types_by_id([each.type_id for each in done])}
    return names - {"Resolver"}


def last_attacked(root):
    return max(root.glob("artifacts/GenerateAttacks/attacked/*"), key=lambda path: int(path.name))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A pipeline that was killed while it generated attacks, and then run again."""
    root = tmp_path_factory.mktemp("pipeline")
    with subprocess.Popen(command(root), stderr=subprocess.DEVNULL, start_new_session=True) as process:
        while process.poll() is None and not list(root.glob("artifacts/GenerateAttacks/attacked/*/*.npz")):
            time.sleep(0.1)
        os.killpg(process.pid, signal.SIGKILL)
    assert not (root / "serving_model").exists()
    assert run(root).returncode == 0
    return root


def test_the_pushed_guard_answers_over_grpc(root, data):
    images, labels = (part[:500] for part in data["test"])
    attacked = kad.attacks.PGD(0.2, seed=0)(kad.guard.load(root / "demo/classifier.keras"), images, labels)
    with kad.serving.Server(root / "serving_model", port=0) as server, kad.serving.Client(server.address) as client:
        clean, caught = client.predict(images), client.predict(attacked)
    assert np.mean(clean["class_id"] == labels) > 0.93 and clean["is_adversarial"].mean() < 0.03
    assert caught["is_adversarial"].mean() > 0.98


def test_the_pipeline_fits_on_the_librarys_mix_and_ranks_realistic_attacks_high(root):
    model, (images, labels) = kad.guard.load(root / "demo/classifier.keras"), digits.load()
    guard = kad.guard.load(max(root.glob("artifacts/FitGuard/*/*/**/guard.keras")))
    used = np.isin(perceptual_hashes(images), guard.card.fitted_on)
    piped = kad.Examples.join([kad.Examples.load(shard) for shard in sorted(last_attacked(root).iterdir())])
    direct = kad.generate_examples(model, (images[used], labels[used]), seed=0, verbose=False)
    assert used.sum() == 1100 and guard.card.attacks == direct.attacks
    assert Counter(piped.attack_names) == pytest.approx(Counter(direct.attack_names), rel=0.05)
    assert piped.recipe.budget == pytest.approx(direct.recipe.budget, rel=0.2)

    images, labels = images[~used][-1500:], labels[~used][-1500:]
    a, few = kad.attacks, (images[:150], labels[:150])
    attacked = np.concatenate(
        [each(model, *few) for each in (a.JpegPGD(0.15), a.Shading(0.6), a.Warp(1), a.Reflection(0.5))]
    )
    attacked = attacked[np.argmax(model(attacked), 1) != np.tile(few[1], 4)]
    # Detection at 1% false alarms moves by 15 points with the seed on so few digits. The AUROC moves by 0.015.
    assert len(attacked) > 300 and auroc(*(guard.inspect(each)["score"] for each in (images, attacked))) > 0.95


def test_a_second_run_is_served_from_the_cache(root):
    assert run(root).returncode == 0
    assert ran(root) == set()
    assert [entry.name for entry in (root / "serving_model").iterdir()] == ["1"]


def test_a_guard_past_its_limits_is_not_pushed_and_the_log_says_why(root):
    result = run(root, "--min-detection", 1.01)
    assert ran(root) == {"EvaluateGuard", "Pusher"}
    assert result.returncode == 1 and "below the limit of 101.0%" in result.stderr
    assert [entry.name for entry in (root / "serving_model").iterdir()] == ["1"]


def test_two_workers_give_the_same_examples_and_a_worse_guard_is_not_blessed(root):
    before = last_attacked(root)
    result = run(root, "--workers", 2, "--fpr", 0.2, "--max-false-alarms", 1, "--detectors", "fast")
    after = last_attacked(root)
    assert before != after and len(list(after.iterdir())) == len(list(before.iterdir())) > 1
    for shard in before.iterdir():
        assert np.array_equal(
            kad.Examples.load(shard).perturbations, kad.Examples.load(after / shard.name).perturbations
        )
    assert result.returncode == 1 and "the last blessed guard's" in result.stdout


def test_changed_files_change_the_digest(tmp_path):
    (tmp_path / "cat").mkdir()
    digests = set()
    for name, content in (("a.png", b"1"), ("a.png", b"2"), ("b.png", b"2")):
        (tmp_path / "cat" / name).write_bytes(content)
        digests.add(kad.tfx.graph.digest(str(tmp_path)))
    assert len(digests) == 3


def test_a_model_without_a_keras_file_gets_the_line_to_add(tmp_path):
    (tmp_path / "saved_model.pb").touch()
    with pytest.raises(ValueError, match=r"model\.save\("):
        storage.load_model(str(tmp_path))


def test_the_stock_trainer_feeds_the_guard(data, tmp_path):
    images, labels = (part[:1100] for part in data["test"])
    np.savez(tmp_path / "small.npz", images=np.uint8(255 * images[:, 5:23, 5:23]), labels=labels)
    *steps, _ = classifier_components(str(tmp_path / "small.npz"), "cnn_r", (18, 18, 1), epochs=2)
    store = tfx.orchestration.metadata.sqlite_metadata_connection_config(str(tmp_path / "metadata.sqlite"))
    tfx.orchestration.LocalDagRunner().run(tfx.dsl.Pipeline("train", str(tmp_path), store, steps))
    classifier = kad.Classifier(storage.load_model(str(tmp_path / "Trainer/model")))
    assert np.mean(classifier.predict(images[:, 5:23, 5:23]).argmax(1) == labels) > 0.5
