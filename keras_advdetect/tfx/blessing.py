"""Whether a guard is good enough to push, and which guard it has to match."""

from typing import Any

from tfx.dsl.input_resolution.strategies.latest_blessed_model_strategy import LatestBlessedModelStrategy

from keras_advdetect.evaluation import Report


def worse(report: Report, baseline: Report) -> list[str]:
    """A guard is worse where its rate is past the baseline's 95% interval, on the same data."""
    new, old = (
        {
            "false_alarm_rate": figures["clean"],
            "undetected_success_rate": figures["worst_case"]["threat_models"]["classifier"],
        }
        for figures in (report.to_dict(), baseline.to_dict())
    )
    return [
        f"Its {key.replace('_', ' ')} is {new[key][key]:.1%}, and the last blessed guard's is {old[key][key]:.1%}."
        for key in new
        if new[key][key] > old[key][f"{key}_interval"][1]
    ]


class LastOtherBlessed(LatestBlessedModelStrategy):
    """The last blessed guard other than `current`. With the stock strategy, a second run would miss the cache."""

    def resolve_artifacts(self, store: Any, input_dict: dict[str, list[Any]]) -> Any:
        current = {artifact.id for artifact in input_dict["current"]}
        others = [artifact for artifact in input_dict["model"] if artifact.id not in current]
        history = {"model": others, "model_blessing": input_dict["model_blessing"]}
        return {**input_dict, **super().resolve_artifacts(store, history)}
