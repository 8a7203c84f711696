"""The few lines with which fitting ends, so that a wrong guess about the data shows at once."""

from keras_advdetect.data.duplicates import LeftOut
from keras_advdetect.guard.card import Card

LOWEST = 3  # the attacks that are named. The card has all of them.


def summary(card: Card, left_out: LeftOut | None = None) -> str:
    """What a newly fitted guard takes, what it was fitted on, and how it did on held-out data."""
    spec, held_out = card.pixels, card.calibration_images + card.outliers
    split = f"{len(card.fitted_on):,} images to fit on, {card.calibration_images:,} to set the threshold"
    if card.outliers:
        split += f", {card.outliers:,} left out because they score like attacks"
    if left_out and any(left_out):
        split += f"; not used: {left_out}"
    accuracy = "unknown, since the data has no labels"
    if card.accuracy is not None:
        accuracy = f"{card.accuracy:.1%} for the classifier alone, on {held_out:,} images"
    threshold = "by the paper's own rule" if card.fpr is None else f"for {100 * card.fpr:g}% false alarms"
    if card.memorised:
        threshold += "; these seem to be the classifier's training images, so calibrate on new ones to catch more"
    rows = [("Input", f"{' x '.join(map(str, spec.shape))} in {spec}")]
    if spec.takes_pictures:
        rows.append(("Picture files", str(spec.preprocessing)))
    rows += [("Accuracy", accuracy), ("Split", split), ("Threshold", threshold)]
    if measured := sorted((each for each in card.held_out_detection if each[2]), key=lambda each: each[1] / each[2]):
        hits, total = (sum(counts) for counts in list(zip(*measured, strict=True))[1:])
        lowest = ", ".join(f"{name} {found} of {count}" for name, found, count in measured[:LOWEST])
        rows.append(("Detected", f"{hits / total:.1%} of {total:,} held-out attacks that do not know the guard"))
        rows.append(("Lowest", lowest))
    return "\n".join(f"{title:15}{text}" for title, text in rows)
