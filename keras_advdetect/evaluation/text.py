"""The report in words."""

import textwrap

from keras_advdetect.evaluation.figures import THREATS, Figures

WIDTH = 100
MAX_ATTACKS = 10  # lines for one attacker, so that the summary fits a screen
MAX_CORRUPTIONS = 5
BEATEN = 0.5  # the share of images getting through from which the report warns
THROUGH = "undetected_success_rate"
EXTERNAL = "Pictures attacked elsewhere"
WITH = {
    "queries": "with only queries",
    "classifier": "with the classifier's weights",
    "service": "with the weights, queries and a guard of their own",
    "guard": "with the guard's gradients",
}


def show(figures: Figures, name: str) -> str:
    """A rate with its interval."""
    low, high = figures[f"{name}_interval"]
    return "-" if figures[name] is None else f"{figures[name]:.1%} ({100 * low:.1f}-{100 * high:.1f})"


def decision(figures: Figures) -> str:
    """Pass or fail against the limits given."""
    if figures["passed"] is None:
        return "No limits were given, so this report neither passes nor fails the guard."
    if figures["passed"]:
        return "PASS: the sample shows that every limit holds."
    if any(gate["status"] == "fail" for gate in figures["gates"]):
        return "FAIL: the guard is outside a limit."
    return "FAIL: there are too few images to show that every limit holds."


def sample(figures: Figures) -> str:
    """The false-alarm rate asked for, and the numbers of images."""
    fpr, data = figures["guard"]["fpr"], figures["provenance"]["data"]
    setting = "by its paper's own rule" if fpr is None else f"for {100 * fpr:g}% false alarms"
    counts = f"{data['images']:,} clean images, of which {data['attacked']:,} were attacked"
    return f"The guard was set {setting}. It was tested on {counts}."


def verdict(figures: Figures) -> list[str]:
    """What a reader must know, in plain sentences."""
    through = {threat: each[THROUGH] for threat, each in figures["worst_case"]["threat_models"].items()}
    sentences = [f"The guard flags {figures['clean']['false_alarm_rate']:.1%} of clean images."]
    if through:
        shares = "; ".join(f"{share:.0%} {WITH[threat]}" for threat, share in through.items())
        sentences.append(f"Taking the best attack for each image, an attacker gets past it on {shares}.")
    if "guard" not in through:
        sentences.append("Attackers who have the guard were not tried, and they usually do far better.")
    if weakest := next((threat for threat, share in through.items() if share >= BEATEN), None):
        sentences.append(f"Do not rely on it against an attacker {WITH[weakest]}.")
    if not all(check["passed"] for check in figures["checks"]):
        sentences.append("A check on the attacks failed, so the guard may be weaker than these figures say.")
    return sentences


def attacks_of(figures: Figures, threat: str) -> list[tuple[str, Figures]]:
    """One attacker's attacks, those that got most through first."""
    found = [(name, each) for name, each in figures["attacks"].items() if each["threat_model"] == threat]
    return sorted(found, key=lambda item: -item[1][THROUGH] * item[1][f"{THROUGH}_n"])


def summary(figures: Figures) -> str:
    """One screen. Attacks on the guard's gradients appear as their worst case at each budget."""
    gates = [gate["text"] for gate in figures["gates"]]
    opening = [" ".join([decision(figures), *gates])] if gates else []
    failed = [f"FAILED: {check['name']}: {check['found']}." for check in figures["checks"] if not check["passed"]]
    return "\n".join(
        [
            *_wrapped([*opening, " ".join([*verdict(figures), sample(figures)])]),
            "",
            *_clean_lines(figures),
            f"{'(95% intervals; * seen in fitting)':50}{'n':>4}{'fooled':>7}{'detected':>20}{'undetected':>20}",
            *_attack_lines(figures),
            *_wrapped([*failed, *figures["notes"]]),
        ]
    )


def _wrapped(paragraphs: list[str]) -> list[str]:
    return [line for paragraph in paragraphs for line in textwrap.wrap(paragraph, WIDTH)]


def _clean_lines(figures: Figures) -> list[str]:
    clean, key = figures["clean"], "false_alarm_rate"
    lines = [f"Clean, n={clean['accuracy_n']}: accuracy {show(clean, 'accuracy')}, false alarms {show(clean, key)}"]
    if clean[key] > 0:
        name, worst = max(clean["classes"].items(), key=lambda item: item[1][f"{key}_interval"][0])
        lines.append(f"  most in class {name!r:.30}: {show(worst, key)}")
    corruptions = sorted(figures["ordinary_changes"].items(), key=lambda item: -item[1][key])[:MAX_CORRUPTIONS]
    return [*lines, "  most under " + ", ".join(f"{name} {each[key]:.0%}" for name, each in corruptions)]


def _attack_lines(figures: Figures) -> list[str]:
    def total(label: str, each: Figures) -> str:
        return f"{label:81}{show(each, THROUGH):>20}"

    def row(name: str, each: Figures) -> str:
        label = f"{name} *" if each["seen_in_fitting"] and each["threat_model"] == "classifier" else name
        return (
            f"  {label:47.47}{each['success_rate_n']:5}{each['success_rate']:7.0%}"
            f"{show(each, 'detection_rate'):>20}{show(each, THROUGH):>20}"
        )

    worst, lines = figures["worst_case"], []
    for threat, overall in worst["threat_models"].items():
        attacks = [(name, each) for name, each in attacks_of(figures, threat) if not each["with_history"]]
        lines.append(total(f"{THREATS[threat]}, worst case", overall))
        if threat == "guard" and worst["white_box_budgets"]:
            lines += [total(f"  {budget}", each) for budget, each in worst["white_box_budgets"].items()]
            continue
        lines += [row(name, each) for name, each in attacks[:MAX_ATTACKS]]
        if len(attacks) > MAX_ATTACKS:
            lines.append(f"  and {len(attacks) - MAX_ATTACKS} more attacks, none of which got more through")
        if "with_history" in overall:
            lines.append(total("  worst case if the service keeps a query history", overall["with_history"]))
    for name, each in attacks_of(figures, "external"):
        lines += [EXTERNAL, row(name, each)]
    return lines
