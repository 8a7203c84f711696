"""Step one of fitting: attacked copies of clean images."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_advdetect import data
from keras_advdetect.attacks import Attack
from keras_advdetect.attacks.victim import Target
from keras_advdetect.data import ImageSet
from keras_advdetect.data.input_spec import InputSpec, to_8_bits
from keras_advdetect.fitting.recipe import Recipe
from keras_advdetect.fitting.synthetic import structured_noise
from keras_advdetect.loading import memorization, read
from keras_advdetect.progress import Verbose, progress

MAX_IMAGES = 6_000
MAX_VALUES = 75_000_000  # in the clean images, of which there will be five copies: about 500 photos


@dataclasses.dataclass(frozen=True)
class Examples:
    """Clean images, and what attacks added to them.

    Attributes:
        sources: For each attacked example, its row in `clean`.
        changes: What was added, as a fraction of the pixel range. A change loses nothing that matters in float16.
        attacks: The names of the attacks used.
        fingerprints: Hashes of the clean images as they were given.
    """

    clean: ImageSet
    sources: np.ndarray
    changes: np.ndarray
    attacks: tuple[str, ...]
    recipe: Recipe
    fingerprints: np.ndarray

    def save(self, file: Any) -> None:
        """Write an `.npz` of plain arrays."""
        clean = self.clean
        facts = [dataclasses.asdict(clean.spec), clean.class_names, self.attacks, dataclasses.asdict(self.recipe)]
        arrays = {key: getattr(self, key) for key in ("sources", "changes", "fingerprints")}
        np.savez(file, images=clean.images, labels=clean.labels, facts=json.dumps(facts), **arrays)

    @classmethod
    def load(cls, file: Any) -> "Examples":
        with np.load(file) as saved:
            spec, names, attacks, recipe = json.loads(str(saved["facts"]))
            clean = ImageSet(saved["images"], saved["labels"], InputSpec(**spec), names and tuple(names))
            return cls(
                clean, saved["sources"], saved["changes"], tuple(attacks), Recipe(**recipe), saved["fingerprints"]
            )

    @classmethod
    def join(cls, parts: Sequence["Examples"]) -> "Examples":
        """Shards that were made apart, as one set."""
        images, labels = (np.concatenate([getattr(part.clean, key) for part in parts]) for key in ("images", "labels"))
        starts = np.cumsum([0] + [len(part.clean) for part in parts])
        return dataclasses.replace(
            parts[0],
            clean=dataclasses.replace(parts[0].clean, images=images, labels=labels),
            sources=np.concatenate([part.sources + start for part, start in zip(parts, starts, strict=False)]),
            changes=np.concatenate([part.changes for part in parts]),
            fingerprints=np.concatenate([part.fingerprints for part in parts]),
        )


def fitting_limit(values_per_image: int) -> int:
    """The most clean images that detectors learn from."""
    return min(MAX_IMAGES, max(MAX_VALUES // values_per_image, 50))


def generate_examples(
    model: Any,
    ds: Any,
    *,
    attacks: Sequence[Attack] | None = None,
    recipe: Recipe | None = None,
    seed: int | Sequence[int] | None = None,
    verbose: Verbose = "auto",
) -> Examples:
    """Attack a sample of `ds`.

    Args:
        attacks: Each is run on every image. By default a mix is, with budgets that suit the model.
        recipe: That mix, if it has been measured already, as for one shard of many.
    """
    classifier, rng = Target.of(model).classifier, np.random.default_rng(seed)
    clean = read(classifier, ds, MAX_IMAGES, int(rng.integers(2**30)), verbose=verbose)
    clean = clean[: fitting_limit(clean.images[0].size)]
    spec, recipe = clean.spec, recipe or Recipe.measure(classifier, clean)
    target = Target(classifier.with_bounds(spec.bounds)).with_shared_weights()
    fingerprints = data.fingerprints(clean.images)
    if recipe.memorised:
        images, kept = memorization.warped(clean, rng), rng.random(len(clean)) >= 0.6
        images[kept] = clean.images[kept]
        clean = dataclasses.replace(clean, images=images)
    everything = np.arange(len(clean))
    jobs = list(recipe.jobs(len(clean), rng)) if attacks is None else [(attack, everything) for attack in attacks]
    sources, added = [everything[:0]], [np.empty((0, *spec.unit_shape), np.float16)]

    def keep(rows: np.ndarray, attacked: np.ndarray) -> None:
        attacked[::2] = to_8_bits(attacked[::2])  # attackers send pictures, and floats too
        sources.append(rows)
        added.append((attacked - spec.to_unit(clean.images[rows])).astype(np.float16))

    with progress("Attacking", sum(len(rows) for _, rows in jobs), verbose) as advance:
        for attack, rows in jobs:
            labels = clean.labels[rows]
            if attack.targeted:
                labels = (labels + rng.integers(1, classifier.num_classes, len(rows))) % classifier.num_classes
            if attack.seed is None:
                attack = dataclasses.replace(attack, seed=int(rng.integers(2**30)))
            keep(rows, spec.to_unit(attack(target, clean.images[rows], labels, on_batch=advance)))
    names = [type(attack).__name__ for attack, _ in jobs]
    if attacks is None:
        rows = rng.permutation(len(clean))[: len(clean) // 4 + 1]
        budgets = recipe.budgets(len(rows), rng, max(recipe.scale, 3 / 255))
        keep(rows, structured_noise(spec.to_unit(clean.images[rows]), budgets, rng))
        names = ["FGSM", *names, "structured noise"]
    used = tuple(dict.fromkeys(names))
    return Examples(clean, np.concatenate(sources), np.concatenate(added), used, recipe, fingerprints)
