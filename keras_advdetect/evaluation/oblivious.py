"""The attacker who has the classifier's weights and knows nothing of the guard: oblivious, or grey-box."""

import math
from collections.abc import Sequence

from keras_advdetect import attacks as a
from keras_advdetect.evaluation.trials import Runner
from keras_advdetect.evaluation.uploads import run_on_files
from keras_advdetect.fitting import Recipe

# L2 and L1 budgets that fool a classifier about as often as an L∞ budget does, as shares of that budget's own norms.
L2_SHARE = 0.33
L1_SHARE = 0.2


def run_suite(runner: Runner, radii: Sequence[float]) -> None:
    """Run the standard attacks on every image. `radii` are L∞ budgets in rising order."""
    for attack in (*_textbook(runner, radii), *_realistic(runner, radii[-1])):
        runner.run("classifier", attack, runner.all_rows)
    run_on_files(runner, radii[-1])


def _textbook(runner: Runner, radii: Sequence[float]) -> list[a.Attack]:
    """Attacks across norms, budgets and confidences."""
    recipe, epsilon = Recipe.measure(runner.guard.classifier, runner.clean), radii[-1]
    return [
        a.FGSM(epsilon),
        *(a.PGD(radius, 10) for radius in radii),
        a.PGD(L2_SHARE * epsilon * math.sqrt(recipe.values), 10, norm=2),
        a.PGD(L1_SHARE * epsilon * recipe.values, 10, norm=1, early_stop=True, confidence=recipe.margin / 2),
        a.AutoPGD(epsilon / 2, 30, loss="dlr", early_stop=True),
        a.DeepFool(),
        a.CarliniWagner(steps=20),
        a.CarliniWagner(recipe.margin, 20),
        *(a.AveragedPGD(radius, 12, mirror=recipe.mirror) for radius in radii),
        a.Square(epsilon, runner.effort.score_queries, early_stop=True),
    ]


def _realistic(runner: Runner, epsilon: float) -> list[a.Attack]:
    """Attacks that leave no colour noise, saved as 8-bit pictures. Fitting imitates all but Frame and Reflection."""
    channels = runner.clean.spec.unit_shape[2]
    suite: list[a.Attack] = [
        a.LowFrequencyPGD(epsilon, scale=2, quantize=True),
        a.Patch(quantize=True),
        a.Frame(quantize=True),
        a.Warp(quantize=True),
        a.Recolor(quantize=True),
        a.Reflection(quantize=True),
        a.Shading(quantize=True),
    ]
    if channels > 1:
        suite.append(a.LuminancePGD(epsilon, quantize=True))
    if runner.clean.spec.takes_pictures:
        suite.append(a.JpegPGD(epsilon))
    return suite
