import dataclasses
import json
import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import keras_advdetect as kad
from keras_advdetect.attacks.adaptive import GuardPGD
from keras_advdetect.evaluation import checks
from keras_advdetect.evaluation.figures import worst_cases
from keras_advdetect.evaluation.trials import Runner
from keras_advdetect.metrics import Rate
from tests.conftest import NAMES


@pytest.fixture(scope="module")
def report(guard, data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(guard, "card", dataclasses.replace(guard.card, class_names=(NAMES[1],) * 10))
        return kad.evaluate(guard, tuple(part[:400] for part in data["test"]), max_images=20, seed=0)


def test_the_figures_are_those_of_a_direct_count(guard, data):
    images, labels = data["test"]
    attack = kad.attacks.FGSM(0.06)
    figures = kad.evaluate(guard, data["test"], attacks=[attack], adaptive=False, max_images=5000).to_dict()
    clean = guard.inspect(images)
    right = clean["class_id"] == labels
    attacked = guard.inspect(attack(guard, images[right], labels[right]))
    fooled, flags = attacked["class_id"] != labels[right], attacked["is_adversarial"]
    (found,) = figures["attacks"].values()
    assert figures["clean"]["accuracy"] == right.mean()
    assert figures["clean"]["false_alarm_rate"] == clean["is_adversarial"].mean()
    assert 0.05 < found["success_rate"] == pytest.approx(fooled.mean(), abs=0.002)
    assert found["detection_rate"] == pytest.approx(flags[fooled].mean(), abs=0.01)
    assert found["undetected_success_rate"] == pytest.approx(np.mean(fooled & ~flags), abs=0.002)
    assert found["seen_in_fitting"] and found["success_rate_n"] == right.sum()


def test_the_three_attackers_are_reported_apart_and_gradients_win(report):
    figures = report.to_dict()
    through = {name: each["undetected_success_rate"] for name, each in figures["worst_case"]["threat_models"].items()}
    assert list(through) == ["classifier", "service", "guard"]
    assert through["guard"] > 0.5
    assert figures["worst_case"]["undetected_success_rate"] >= max(
        each["undetected_success_rate"] for each in figures["attacks"].values()
    )
    assert any("own guard" in name for name in figures["attacks"])
    assert "Do not rely on it" in str(report).replace("\n", " ")
    assert len(str(report).splitlines()) <= 40 and max(map(len, str(report).splitlines())) <= 110


def test_a_stronger_attacker_is_credited_with_a_weaker_ones_attacks(guard, data):
    clean = guard.read(data["test"], 100)
    answers = guard.inspect(clean.images)
    passing = clean[~answers["is_adversarial"] & (answers["class_id"] == clean.labels)]
    first, other = passing[:4], passing[passing.labels != passing.labels[0]][:1]
    runner = Runner(guard, first, guard.inspect(first.images)["logits"], np.random.default_rng(0), False)
    # A clean image of another class gets past the guard, and an unchanged one fools nobody.
    runner.record("swap", "swap", "classifier", (np.inf, 1.0), np.arange(1), other.images)
    for threat in ("service", "guard"):
        runner.record(threat, threat, threat, (np.inf, 0.1), runner.everything, first.images)
    worst = worst_cases(runner, [(np.inf, 0.1), (np.inf, 1.0)])
    assert [each["undetected_success_rate"] for each in worst["threat_models"].values()] == [0.25] * 3
    assert [each["undetected_success_rate"] for each in worst["white_box_budgets"].values()] == [0, 0.25]


def test_a_weak_attack_fails_the_checks(guard, data, monkeypatch):
    monkeypatch.setattr(GuardPGD, "perturb", lambda self, victim, state, seed: state["origin"])
    monkeypatch.setattr(guard, "_classifier", None)
    clean = guard.read(data["test"], 16)
    runner = Runner(guard, clean, guard.inspect(clean.images)["logits"], np.random.default_rng(0), False)
    runner.run("guard", kad.attacks.WeightedPGD(0.2), runner.everything)
    assert not checks.on_the_guard(runner, (np.inf, 0.2))[0].passed


def test_the_json_is_strict_and_other_suffixes_are_refused(report, tmp_path):
    report.save(tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail) == report.to_dict()
    with pytest.raises(ValueError, match=r"\.html or \.json"):
        report.save(tmp_path / "report.pdf")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on the PATH")
def test_the_page_stands_alone_and_names_stay_text(report, tmp_path):
    report.save(tmp_path / "report.html")
    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
        assert page.inner_text("#verdict").startswith("The guard flags")
        assert page.locator(".charts img").count() == 5 and page.locator(".gallery img").count() > 10
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert NAMES[1] in page.inner_text("body") and page.locator("#injected").count() == 0
        page.set_content(report._repr_html_())
        assert page.frame_locator("iframe").locator("h1").inner_text() == "Guard report"


def test_intervals_are_wilsons():
    assert Rate(0, 100).interval == pytest.approx((0, 0.0370), abs=1e-4)
    assert Rate(50, 100).interval == pytest.approx((0.4038, 0.5962), abs=1e-4)
