import dataclasses
import subprocess
from pathlib import Path

import numpy as np
import pytest
import yaml

from keras_advdetect import calibration
from keras_advdetect.data import InputSpec
from keras_advdetect.data.traffic import LEVELS, CleanTraffic
from keras_advdetect.guard import Card
from keras_advdetect.serving.drift import FALSE_ALARMS, WINDOW, Drift

ALERTS = Path(__file__).parent.parent / "serving/alerts.yaml"


def calibrated(rng, count, draw):
    """A card calibrated on `count` scores from `draw`, and a function that gives a window of outputs."""
    scores = draw(count)
    threshold = calibration.threshold(scores, 0.01)
    traffic = CleanTraffic("", 1, 1, 1, count, {"score": np.quantile(scores, LEVELS).tolist()})
    card = Card(InputSpec((8, 8), "float32", (0, 1)), (), (), 0.1, fpr=0.01, calibration_images=count, traffic=traffic)

    def window(shift=0.0):
        scores = draw(WINDOW) + shift + rng.normal(0, 1e-6, WINDOW)  # an export rounds differently
        return {"score": scores, "is_adversarial": scores > threshold}

    return card, window


def alarms(drift):
    return {name for name, limit in drift.limits.items() if drift.statistics[name] > limit}


@pytest.mark.parametrize(("count", "lowest"), [(99, -np.inf), (2000, -np.inf), (2000, 0)])
def test_the_drift_alarm_keeps_its_false_alarm_rate(count, lowest):
    rng, raised, trials = np.random.default_rng(0), 0, 2000
    drift = None
    for _ in range(trials):
        card, window = calibrated(rng, count, lambda n: np.maximum(rng.normal(size=n), lowest))
        drift = drift or Drift(card, {"score"})  # its limits depend only on the count, and are slow to compute
        drift._quantiles["score"] = np.array(card.traffic.quantiles["score"])
        drift.observe(window())
        raised += bool(alarms(drift))
    assert raised <= 3 * FALSE_ALARMS * trials


def test_the_drift_alarm_follows_the_last_full_window():
    rng = np.random.default_rng(0)
    card, window = calibrated(rng, 2000, lambda n: rng.normal(size=n))
    drift = Drift(card, {"score"})
    for shift, expected in ((-0.4, {"score"}), (0, set()), (1, {"score", "is_adversarial"})):
        before, outputs = alarms(drift), window(shift)
        drift.observe({name: values[:-1] for name, values in outputs.items()})
        assert alarms(drift) == before
        drift.observe({name: values[-1:] for name, values in outputs.items()})
        assert alarms(drift) == expected
    for changes in ({"memorised": True}, {"traffic": None}):
        assert list(Drift(dataclasses.replace(card, **changes), {"score"}).limits) == ["is_adversarial"]


# An hour of ordinary traffic, as series of one value a minute, and for each alert the series that differ.
QUIET = {
    "advdetect_images_total{}": "0+1000x60",
    'advdetect_flagged_images_total{cause="detector"}': "0+10x60",
    'advdetect_flagged_images_total{cause="class_change"}': "0+2x60",
    'advdetect_flagged_images_total{cause="unreadable"}': "0+5x60",
    'advdetect_drift_alarm{output="is_adversarial"}': "0x57 1x2",
    'advdetect_drift_alarm{output="score"}': "0x50 1x9",
    "advdetect_history_pushed_out_total{}": "7x60",
    'advdetect_up{part="history"}': "1x60",
    'advdetect_requests_total{code="OK"}': "0+1000x60",
    'advdetect_requests_total{code="INVALID_ARGUMENT"}': "0+500x60",
    'advdetect_requests_total{code="UNAVAILABLE"}': "0+10x60",
    'advdetect_request_seconds_bucket{le="2.5"}': "0+999x60",
    'advdetect_request_seconds_bucket{le="5.0"}': "0+1000x60",
    'advdetect_request_seconds_bucket{le="+Inf"}': "0+1000x60",
}
TROUBLE = {
    "GuardFlagRateHigh": {'advdetect_drift_alarm{output="is_adversarial"}': "0x50 1x9"},
    "GuardScoresDrifted": {'advdetect_drift_alarm{output="score"}': "0x20 1x39"},
    "GuardQueryAttack": {'advdetect_flagged_images_total{cause="retry"}': "0x57 100x2"},
    "GuardBadPictures": {'advdetect_flagged_images_total{cause="scaling"}': "0+50x60"},
    "GuardHistoryOverflowing": {"advdetect_history_pushed_out_total{}": "0+5x60"},
    "GuardPartDown": {'advdetect_up{part="history"}': "1x55 0x4"},
    "GuardRequestsFailing": {'advdetect_requests_total{code="UNAVAILABLE"}': "0+200x60"},
    "GuardSlow": {'advdetect_request_seconds_bucket{le="2.5"}': "0+900x60"},
}


def test_each_alert_fires_on_its_own_trouble_and_on_nothing_else(tmp_path):
    assert set(TROUBLE) == {rule["alert"] for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}
    cases = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in (QUIET | changes).items()],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "60m",
                    "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
                }
            ],
        }
        for alert, changes in {None: {}, **TROUBLE}.items()
    ]
    (tmp_path / "cases.yaml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": cases}))
    subprocess.run(["promtool", "test", "rules", tmp_path / "cases.yaml"], check=True)
