"""The few lines with which fitting ends, so that a wrong guess about the data shows at once."""

from keras_advdetect.data.duplicates import LeftOut
from keras_advdetect.guard.card import Card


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
    if measured := [(name, hits, total) for name, hits, total in card.held_out_detection if total]:
        rows.append(("Detected", "of held-out attacks that do not know the guard (`evaluate` runs stronger ones):"))
        width = max(len(name) for name, *_ in measured)
        rows += [("", f"{name:{width}} {hits / total:6.1%} ({hits} of {total})") for name, hits, total in measured]
    return "\n".join(f"{title:15}{text}" for title, text in rows)
