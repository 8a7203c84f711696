import dataclasses
import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from playwright.sync_api import sync_playwright

import keras_advdetect as kad
from keras_advdetect import metrics
from keras_advdetect.cli import main
from keras_advdetect.evaluation import Limits, checks, effort, figures, gates, uploads
from keras_advdetect.evaluation.provenance import provenance
from keras_advdetect.evaluation.trials import Runner
from keras_advdetect.metrics import Rate
from tests.conftest import NAMES

THROUGH = "undetected_success_rate"
FITTED_ON = ("FGSM", "Warp", "structured noise")  # names that default fitting records
NOT_UTF8 = b"caf\xe9".decode(errors="surrogateescape")


@pytest.fixture(scope="module")
def guard(model, data):
    """A guard with one view, on which the report's many attacks compile sooner."""
    detectors, ds = [kad.detectors.LightObservers(), kad.detectors.Margin()], tuple(part[:400] for part in data["fit"])
    return kad.fit_detectors(model, ds, detectors=detectors, attacks=[kad.attacks.FGSM(0.2)], seed=0, verbose=False)


@pytest.fixture(scope="module")
def report(guard, data):
    """The whole report with shorter searches, on 300 new images and 50 that the guard has seen."""
    ds = tuple(np.concatenate([new[:300], seen[:50]]) for new, seen in zip(data["test"], data["fit"], strict=True))
    quick = effort.Effort(16, 32, 100, 20, steps=40, targets=2, own_guard_images=120, check_images=4)

    def fit_quickly(*args, **kwargs):
        own = kad.fit_detectors(*args, attacks=[kad.attacks.FGSM(0.2)], **kwargs)
        assert own.card.detectors == guard.card.detectors
        return own

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("keras_advdetect.evaluation.transfer.fit_detectors", fit_quickly)
        patch.setattr(
            guard, "card", dataclasses.replace(guard.card, class_names=(NAMES[1], NOT_UTF8) * 5, attacks=FITTED_ON)
        )
        patch.setattr(effort, "SMALL_IMAGES", quick)
        return kad.evaluate(guard, ds, max_false_alarms=0.1, max_undetected=0.01, seed=0)


@pytest.fixture
def runner(guard, data):
    """Eight images that the guard passes and the classifier has right."""
    clean = guard.read(tuple(part[:100] for part in data["test"]), 100)
    answers = guard.inspect(clean.images)
    rows = np.flatnonzero(~answers["is_adversarial"] & (answers["class_id"] == clean.labels))[:8]
    return Runner(guard, clean[rows], answers["logits"][rows], np.random.default_rng(0), False)


def test_the_figures_are_those_of_a_direct_count(guard, data, monkeypatch):
    monkeypatch.setattr(effort, "SMALL_IMAGES", dataclasses.replace(effort.SMALL_IMAGES, corrupted_images=8))
    ds = tuple(part[:600] for part in data["test"])
    attack, unseen = kad.attacks.FGSM(0.06), guard.read(ds, 600)
    found = kad.evaluate(guard, ds, attacks=[attack], adaptive=False, max_images=600, seed=0).to_dict()
    images, labels, clean = unseen.images, unseen.labels, guard.inspect(unseen.images)
    right = clean["class_id"] == labels
    attacked = guard.inspect(attack(guard, images[right], labels[right]))
    fooled, flags = attacked["class_id"] != labels[right], attacked["is_adversarial"]
    (fgsm,) = found["attacks"].values()
    assert found["clean"]["accuracy"] == pytest.approx(right.mean(), abs=0.002) and len(unseen) > 590
    assert found["clean"]["false_alarm_rate"] == pytest.approx(clean["is_adversarial"].mean(), abs=0.002)
    assert 0.05 < fgsm["success_rate"] == pytest.approx(fooled.mean(), abs=0.004)
    assert fgsm["detection_rate"] == pytest.approx(flags[fooled].mean(), abs=0.02)
    assert fgsm[THROUGH] == pytest.approx(np.mean(fooled & ~flags), abs=0.004) and fgsm["seen_in_fitting"]
    assert found["detection"]["detection_rate"] == fgsm["detection_rate"] and found["passed"] is None

    rows = {row["fpr"]: row for row in found["tradeoff"]}
    assert (min(rows), max(rows)) == (0.001, 0.1) and rows[0.001]["detection_rate"] is None
    at_five = np.mean(attacked["score"][fooled] > np.quantile(clean["score"], 0.95))
    assert rows[0.01]["detection_rate"] <= rows[0.05]["detection_rate"] == pytest.approx(at_five, abs=0.04)


def test_the_four_attackers_are_reported_apart_on_the_same_images(report):
    found = report.to_dict()
    attackers = found["worst_case"]["threat_models"]
    assert list(attackers) == ["queries", "classifier", "service", "guard"]
    assert {each[f"{THROUGH}_n"] for each in attackers.values()} == {16}
    queries, classifier, service, white_box = (each[THROUGH] for each in attackers.values())
    assert attackers["queries"]["with_history"][THROUGH] <= queries and max(queries, classifier) <= service <= white_box
    assert white_box > 0.5 and "Do not rely on it" in str(report).replace("\n", " ")
    assert any("own guard" in name and each["success_rate"] for name, each in found["attacks"].items())
    assert len(str(report).splitlines()) <= 40 and max(map(len, str(report).splitlines())) <= 110


def test_it_says_what_fitting_has_seen_and_what_was_tested(report):
    found = report.to_dict()
    seen = {name.split()[0]: each["seen_in_fitting"] for name, each in found["attacks"].items()}
    assert seen["Square"] and seen["RayS"] and seen["Warp"] and not (seen["Reflection"] or seen["Frame"])
    assert not all(each["seen_in_fitting"] for each in found["ordinary_changes"].values())
    tested, left_out = found["provenance"], found["provenance"]["data"]["left_out"]
    assert left_out["fitting"] > 20 and left_out["calibration"] > 8 and 50 <= sum(left_out.values()) <= 53
    assert found["clean"]["false_alarm_rate_n"] == tested["data"]["images"] == 350 - sum(left_out.values())
    assert f"{left_out['calibration']} used in calibration" in str(report).replace("\n", " ")
    assert tested["seed"] == 0 and tested["versions"]["keras-advdetect"] == kad.__version__


def test_the_guards_hash_survives_saving_and_follows_the_threshold(report, guard, runner, tmp_path):
    guard.save(tmp_path / "guard.keras")
    copy, recorded = kad.guard.load(tmp_path / "guard.keras"), report.to_dict()["provenance"]["guard_sha256"]
    assert provenance(copy, None, runner.clean, 0, 0)["guard_sha256"] == recorded
    copy.set_threshold(guard.threshold + 1)
    assert provenance(copy, None, runner.clean, 0, 0)["guard_sha256"] != recorded


def test_the_query_attack_is_run_again_through_the_history(runner, monkeypatch):
    def gets_six_through(threat, attack, rows, note):
        others = [runner.clean.images[runner.clean.labels != label][0] for label in runner.clean.labels[:6]]
        runner.record("RayS", "RayS", threat, None, rows[:6], np.stack(others))

    def history_alone(history, images, classes, flags):
        answers.extend(found := check(history, images, classes, np.zeros_like(flags)))
        return found

    answers, check = [], kad.serving.History.check
    monkeypatch.setattr(kad.serving.History, "check", history_alone)
    monkeypatch.setattr(runner, "run", gets_six_through)
    runner.effort = dataclasses.replace(runner.effort, label_queries=60)
    kad.evaluation.querying.run_queries(runner, 0.2)
    with_history = runner.trials[1]
    assert with_history.rows.tolist() == [0, 1, 2, 3, 4, 5] and len(answers) > 100 and sum(answers) > 20
    assert 0 < len(with_history.evaded) < 6 == runner.evaded("queries").sum()


def test_files_are_attacked_at_their_own_size(runner, tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_SIDE", 56)
    monkeypatch.setattr(uploads, "MAX_SIZES", 0)
    uploads.run_on_files(runner, 0.3)
    assert not runner.trials
    for index, picture in enumerate(runner.clean.spec.to_pictures(runner.clean.images)):
        (folder := tmp_path / str(runner.clean.labels[index])).mkdir(exist_ok=True)
        Image.fromarray(picture[..., 0]).resize((56 + 28 * (index % 2),) * 2).save(folder / f"{index}.png")
    runner.clean = runner.guard.read(tmp_path, 8)
    uploads.run_on_files(runner, 0.3)
    (trial,) = runner.trials
    assert trial.name == "JpegPGD Linf 0.3 on the file" and trial.fooled().sum() >= 6
    for row, image in trial.pictures.items():
        assert 0.05 < np.abs(image - runner.clean.images[row]).max() < 0.5


def test_a_stronger_attacker_is_credited_with_the_weaker_ones_attacks(runner):
    # A clean image of another class gets past the guard, and an unchanged one fools nobody.
    clean = runner.clean
    for row, (threat, radius) in enumerate((("queries", 1.0), ("classifier", 0.5))):
        other = clean.images[clean.labels != clean.labels[row]][:1]
        runner.record("swap", "swap", threat, (math.inf, radius), np.array([row]), other)
    for threat in ("service", "guard"):
        runner.record(threat, threat, threat, (math.inf, 0.1), runner.remaining(threat), clean.images[2:])
    worst = figures.worst_cases(runner, [(math.inf, 0.1), (math.inf, 0.5)])
    assert [8 * each[THROUGH] for each in worst["threat_models"].values()] == [1, 1, 2, 2]
    assert [8 * each[THROUGH] for each in worst["white_box_budgets"].values()] == [0, 1]


@pytest.mark.parametrize(
    ("shape", "classes", "benchmark"),
    [((28, 28), 10, "MNIST"), ((32, 32, 3), 10, "CIFAR-10"), ((224, 224, 3), 1000, "ImageNet"), ((80, 80, 3), 3, None)],
)
def test_a_weak_attack_fails_the_checks_on_few_images(runner, monkeypatch, shape, classes, benchmark):
    monkeypatch.setattr(Runner, "attack", lambda self, attack, rows, *args, **kwargs: self.clean.images[rows])
    assert not checks.on_the_guard(runner, (math.inf, 0.2))[0].passed
    runner.clean = dataclasses.replace(runner.clean, spec=dataclasses.replace(runner.clean.spec, shape=shape))
    runner.logits = np.zeros((8, classes))
    found = checks._against_robust_classifiers(runner)
    assert [(check.passed, benchmark in check.found) for check in found] == ([(False, True)] if benchmark else [])


def gate(hits, total, limit):
    found = {"worst_case": figures.rate(THROUGH, Rate(hits, total)), "attacks": {}}
    return gates.gates(found, Limits(max_undetected=limit))[0]


def test_a_gate_passes_only_if_the_sample_shows_the_limit(report):
    assert (gate(0, 8, 0.01)["status"], gate(0, 8, 0.01)["images_needed"]) == ("undecided", 381)
    assert "381 attacked images" in gate(0, 8, 0.01)["text"]
    assert [gate(*case, 0.01)["status"] for case in ((0, 380), (0, 381), (3, 64))] == ["undecided", "pass", "fail"]
    assert report.passed is False and [each["status"] for each in report.to_dict()["gates"]] == ["pass", "fail"]
    assert len(report.breaches()) == 1 and report.breaches(max_false_alarms=0.1, min_detection=0.3) == []
    assert "below the limit of 101.0%" in report.breaches(min_detection=1.01)[0]


@settings(deadline=None, derandomize=True)
@given(st.floats(0, 0.9), st.floats(0.001, 0.09))
def test_the_images_needed_are_just_enough(share, gap):
    needed = metrics.trials_needed(share, share + gap)
    assert metrics.wilson(share, needed)[1] <= share + gap + 1e-9 <= metrics.wilson(share, needed - 1)[1] + 2e-9


@pytest.mark.parametrize("alike", [0.3, 30])
def test_the_interval_of_average_detection_covers_the_truth(alike):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(400):
        shares = rng.binomial(12, rng.beta(9 * alike, alike, 30)) / 12
        covered += metrics.wilson(shares.mean(), metrics.effective_trials(shares, 360))[0] <= 0.9
    assert covered >= 0.97 * 400


def test_intervals_are_wilsons():
    assert Rate(0, 100).interval == pytest.approx((0, 0.0370), abs=1e-4)
    assert Rate(50, 100).interval == pytest.approx((0.4038, 0.5962), abs=1e-4)


def test_the_last_class_of_the_classifier_form_wins_exactly_where_the_guard_flags(guard, data):
    images, labels = (part[:48] for part in data["test"])
    images = np.concatenate([images, kad.attacks.FGSM(0.2)(guard, images[:16], labels[:16]), images[:1] * np.nan])
    expected, logits = guard.inspect(images), np.asarray(guard.as_classifier()(images))
    assert 5 < expected["is_adversarial"].sum() < 25
    assert np.array_equal(logits.argmax(1), np.where(expected["is_adversarial"], 10, expected["class_id"]))
    np.testing.assert_allclose(logits[:-1, :10], expected["logits"][:-1], atol=1e-4)
    barely = kad.guard.wrapper.RejectLogit()(np.float32([[50, 0]] * 2), np.float32([1e-9, 0]))
    assert np.argmax(barely, 1).tolist() == [2, 0]


def test_the_foolbox_and_art_examples_attack_the_guard(guard, data, runner):
    page = (Path(__file__).parents[1] / "docs/report.md").read_text("utf-8")
    names = {"kad": kad, "guard": guard, "test": (runner.clean.images, runner.clean.labels)}
    exec("\n".join(re.findall(r"```py\n(.*?)```", page, re.DOTALL)), names)
    found = names["report"].to_dict()["attacks"]
    assert list(found) == ["foolbox_pgd", "art_bim"]
    assert all(each["threat_model"] == "guard" and each["success_rate"] > 0 for each in found.values())


@pytest.mark.parametrize("function", [lambda images, labels: images[:1], lambda images, labels: (images, images)])
def test_a_function_that_returns_something_else_is_refused(runner, function):
    with pytest.raises(ValueError, match=r"lambda must return the attacked images alone, of shape \(8, 28, 28, 1\)"):
        runner.run_function(function)


def test_the_command_takes_attacks_budgets_and_pictures_attacked_elsewhere(runner, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("keras_advdetect.cli.common.load", lambda path: runner.guard)
    clean = runner.clean
    np.savez(tmp_path / "clean.npz", images=clean.images, labels=clean.labels)
    # Each is a clean image, filed under another class: wrong, and not flagged.
    for index, (picture, label) in enumerate(zip(clean.spec.to_pictures(clean.images), clean.labels, strict=True)):
        (folder := tmp_path / "elsewhere" / str((label + 1) % 10)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture[..., 0]).save(folder / f"{index}.png")
    words = f"evaluate g.keras {tmp_path}/clean.npz --attack FGSM --epsilon 2/255 0.25 --attacked {tmp_path}/elsewhere"
    assert main([*words.split(), "--no-adaptive", "--max-undetected", "30%", "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert list(found["attacks"]) == ["FGSM Linf 2/255", "FGSM Linf 0.25", "Attacked elsewhere"]
    assert [each["status"] for each in found["gates"]] == ["undecided", "fail"]
    assert found["attacks"]["Attacked elsewhere"][THROUGH] == 1 and len(found["breaches"]) == 2


def test_the_json_is_strict_and_other_suffixes_are_refused(report, tmp_path):
    report.save(tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail) == report.to_dict()
    assert rb"caf\udce9".decode() in report.to_dict()["clean"]["classes"] and str(report).encode()
    with pytest.raises(ValueError, match=r"\.html or \.json"):
        report.save(tmp_path / "report.pdf")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on the PATH")
def test_the_page_stands_alone_fits_phones_and_paper_and_names_stay_text(report, tmp_path):
    report.save(tmp_path / "report.html")
    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
        assert re.match(r"Guard report\s+FAIL.*set for 1% false alarms.*16 were", page.inner_text("body"), re.DOTALL)
        assert report.to_dict()["provenance"]["guard_sha256"] in page.inner_text("#provenance")
        assert page.locator(".charts img").count() == 5 and page.locator(".gallery img").count() > 10
        assert page.locator(".attacks .key").count() == len(report.to_dict()["attacks"])
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert NAMES[1] in page.inner_text("body") and page.locator("#injected").count() == 0
        hidden = """[...document.querySelectorAll("body *")].filter(each =>
            getComputedStyle(each).overflowY != "visible"
            && each.tagName != "IMG" || each.getBoundingClientRect().right > innerWidth).length"""
        for media, width in (("screen", 420), ("screen", 800), ("screen", 1280), ("print", 688)):
            page.emulate_media(media=media)
            page.set_viewport_size({"width": width, "height": 900})
            assert page.evaluate(hidden) == 0, (media, width)
        page.set_content(report._repr_html_())
        assert page.frame_locator("iframe").locator("h1").inner_text() == "Guard report"
