"""What a new guard takes over from an earlier one, after the classifier was retrained.

A denoiser knows the images and the look of attacks, and little of the classifier. Every other part is fitted anew.
"""

from collections.abc import Sequence

from keras_advdetect.backend.part import Part
from keras_advdetect.components.denoiser import BROAD, FINE
from keras_advdetect.guard import GuardedModel


def denoisers_of(guard: GuardedModel | None, shape: Sequence[int] | None = None) -> dict[str, Part]:
    """The guard's denoisers by name. It must have some, and take images of `shape` if that is given."""
    if guard is None:
        return {}
    if not isinstance(guard, GuardedModel):
        raise TypeError(f"`start_from` must be a guard, as `kad.guard.load` gives. Received: {type(guard).__name__}")
    if shape is not None and guard.card.pixels.shape != tuple(shape):
        raise ValueError(f"`start_from` takes images of shape {guard.card.pixels.shape}. These have {tuple(shape)}.")
    if not (found := {layer.name: layer for layer in guard.layers if layer.name in (BROAD.name, FINE.name)}):
        raise ValueError("`start_from` has no denoiser to take over, as guards of release 0.2.0 do not. Leave it out.")
    return found


def learned_from(guard: GuardedModel | None) -> tuple[int | str, ...]:
    """The hashes of the images that those denoisers have seen, which must not set or test the new threshold."""
    return () if guard is None else guard.card.fitted_on
