"""Step one of fitting: attacked copies of clean images."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_advdetect.attacks import Attack, JpegPGD, ThroughResize
from keras_advdetect.attacks.victim import Target
from keras_advdetect.backend.batching import chunk_size
from keras_advdetect.backend.threads import side_by_side
from keras_advdetect.data import Described, ImageSet, InputSpec, Preprocessing, pictures
from keras_advdetect.data.duplicates import perceptual_hashes
from keras_advdetect.data.input_spec import to_8_bits
from keras_advdetect.fitting.recipe import Job, Recipe
from keras_advdetect.fitting.synthetic import structured_noise
from keras_advdetect.loading import memorization, read
from keras_advdetect.progress import Advance, Verbose, progress

MAX_IMAGES = 6_000
MAX_VALUES = 75_000_000  # in the clean images, of which there will be six copies: about 500 photos
WARPED_SHARE = 0.6  # of images that the classifier was trained on are warped, so that it treats them as new ones
FILES_SHARE = 0.2  # of large files are also attacked at their own size
MAX_FILE_SCALE = 3  # times the model's size. A larger file is first reduced to that, which bounds time and memory

Attacked = tuple[str, np.ndarray, np.ndarray]  # an attack's name, the rows of its images, and what it added to them


@dataclasses.dataclass(frozen=True)
class Examples:
    """Clean images, and what attacks added to them. `generate_examples` makes them, and `fit_guard` learns from them.

    Attributes:
        clean: The clean images, with their labels.
        sources: For each attacked example, its row in `clean`.
        perturbations: For each, what was added, as a fraction of the pixel range, in float16.
        attack_names: For each, the attack that made it.
        attacks: The names of all attacks used.
        recipe: What was measured of the classifier, to choose the attacks' budgets.
        fingerprints: Hashes of the clean images as they were given.

    Example:
        >>> kad.generate_examples(model, ds).save("examples.npz")
        >>> guard = kad.fit_guard(model, kad.Examples.load("examples.npz"))
    """

    clean: ImageSet
    sources: np.ndarray
    perturbations: np.ndarray
    attack_names: np.ndarray
    attacks: tuple[str, ...]
    recipe: Recipe
    fingerprints: np.ndarray

    def save(self, file: Any) -> None:
        """Write an `.npz` file of plain arrays, to a path or an open file."""
        clean = self.clean
        facts = [dataclasses.asdict(clean.spec), clean.class_names, self.attacks, dataclasses.asdict(self.recipe)]
        arrays = {key: getattr(self, key) for key in ("sources", "attack_names", "fingerprints")}
        np.savez(
            file,
            images=clean.images,
            labels=clean.labels,
            changes=self.perturbations,
            facts=json.dumps(facts),
            **arrays,
        )

    @classmethod
    def load(cls, file: Any) -> "Examples":
        """Read the examples that `save` wrote, in this release or an earlier one, from a path or an open file."""
        with np.load(file) as saved:
            spec, names, attacks, recipe = json.loads(str(saved["facts"]))
            return cls(
                clean=ImageSet(saved["images"], saved["labels"], InputSpec(**spec), names and tuple(names)),
                sources=saved["sources"],
                perturbations=saved["changes"],
                attack_names=saved.get(
                    "attack_names", np.full(len(saved["sources"]), "all attacks")
                ),  # format 1 has none
                attacks=tuple(attacks),
                recipe=Recipe(*recipe.values()),  # by position, since format 1 has another name for one field
                fingerprints=saved["fingerprints"],
            )

    @classmethod
    def join(cls, parts: Sequence["Examples"]) -> "Examples":
        """Return shards that were made apart, for one classifier and from different images, as one set."""
        images, labels = (np.concatenate([getattr(part.clean, key) for part in parts]) for key in ("images", "labels"))
        starts = np.cumsum([0] + [len(part.clean) for part in parts])
        return dataclasses.replace(
            parts[0],
            clean=dataclasses.replace(parts[0].clean, images=images, labels=labels, files=None),
            sources=np.concatenate([part.sources + start for part, start in zip(parts, starts, strict=False)]),
            perturbations=np.concatenate([part.perturbations for part in parts]),
            attack_names=np.concatenate([part.attack_names for part in parts]),
            attacks=tuple(dict.fromkeys(name for part in parts for name in part.attacks)),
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
    preprocessing: Preprocessing | None = None,
    class_names: Sequence[str] | None = None,
    seed: int | Sequence[int] | None = None,
    verbose: Verbose = "auto",
) -> Examples:
    """Attack a sample of clean images, which is the first step of `fit_detectors`.

    Args:
        model: A trained Keras classifier, or a `Classifier`.
        ds: Clean images, in any form that `fit_detectors` takes. Up to 6,000 are used, or about 500 photos.
        attacks: Attacks to run on every image. By default a mix, with budgets that suit the model.
        recipe: The `recipe` of earlier examples, so that several shards use the same mix.
        preprocessing: How picture files are brought to the model's size. See `kad.Preprocessing`.
        class_names: The classes in the order of the model's outputs.
        seed: Makes the result repeatable.
        verbose: Whether to show progress.

    Returns:
        `Examples`, for `fit_guard`.

    Raises:
        ValueError: If the data does not suit the model. The message names the likely cause.

    Example:
        >>> examples = kad.generate_examples(model, ds, attacks=[kad.attacks.FGSM(0.2)])
    """
    classifier, rng = Target.of(model).classifier, np.random.default_rng(seed)
    if isinstance(ds, ImageSet):  # the split has already removed near copies
        clean = ds
    else:
        described = Described(ds, preprocessing, class_names)
        clean = read(classifier, described, MAX_IMAGES, int(rng.integers(2**30)), verbose=verbose).distinct()
    clean = clean[: fitting_limit(clean.images[0].size)]
    recipe, fingerprints = recipe or Recipe.measure(classifier, clean), perceptual_hashes(clean.images)
    exact = Target(classifier.with_bounds(clean.spec.bounds)).with_shared_weights()
    rough, made = dataclasses.replace(exact, rough=True), list[Attacked]()
    warped = rng.random(len(clean)) < (WARPED_SHARE if recipe.memorised else 0)
    if warped.any():
        images = clean.images.copy()
        images[warped] = memorization.warped(clean[warped], rng)
        clean = dataclasses.replace(clean, images=images)
    if attacks is None:
        jobs = list(recipe.jobs(len(clean), clean.spec.unit_shape[2], rng))
        made += [*_imitations(clean, recipe, rng), *_on_files(rough, clean, np.flatnonzero(~warped), recipe, verbose)]
    else:
        jobs = [(type(attack).__name__, attack, np.arange(len(clean))) for attack in attacks]
    with progress("Attacking", sum(len(rows) for *_, rows in jobs), verbose) as advance:
        runs = [
            functools.partial(_run, job, rough if attacks is None else exact, clean, own, advance)
            for job, own in zip(jobs, rng.spawn(len(jobs)), strict=True)
        ]
        made += side_by_side(runs)
    return Examples(
        clean=clean,
        sources=np.concatenate([np.zeros(0, int), *(rows for _, rows, _ in made)]),
        perturbations=np.concatenate([np.zeros((0, *clean.spec.unit_shape), np.float16), *(each for *_, each in made)]),
        attack_names=np.array([name for name, rows, _ in made for _ in rows], str),
        attacks=tuple(dict.fromkeys(name for name, *_ in made)),
        recipe=recipe,
        fingerprints=fingerprints,
    )


def _run(job: Job, target: Target, clean: ImageSet, rng: np.random.Generator, advance: Advance) -> Attacked:
    name, attack, rows = job
    images, labels, classes = clean.images[rows], clean.labels[rows], target.classifier.num_classes
    if attack.targeted:
        labels = (labels + rng.integers(1, classes, len(rows))) % classes
    if attack.seed is None:
        attack = dataclasses.replace(attack, seed=int(rng.integers(2**30)))
    attacked = attack(target, images, labels, on_batch=advance)
    return name, rows, _perturbations(clean.spec.to_unit(attacked), clean.spec.to_unit(images))


def _perturbations(attacked: np.ndarray, originals: np.ndarray) -> np.ndarray:
    attacked[::2] = to_8_bits(attacked[::2])  # attackers send pictures, and floats too
    return (attacked - originals).astype(np.float16)


def _imitations(clean: ImageSet, recipe: Recipe, rng: np.random.Generator) -> Iterator[Attacked]:
    """Random patterns like those of gradient-free attacks, which would take hundreds of passes to find."""
    rows = rng.permutation(len(clean))[: len(clean) // 4 + 1]
    originals, budgets = (
        clean.spec.to_unit(clean.images[rows]),
        recipe.budgets(len(rows), rng, max(recipe.scale, 3 / 255)),
    )
    yield "structured noise", rows, _perturbations(structured_noise(originals, budgets, rng), originals)


def _on_files(
    target: Target, clean: ImageSet, rows: np.ndarray, recipe: Recipe, verbose: Verbose
) -> Iterator[Attacked]:
    """Attacks on files that are larger than the model's input, made through the resize and saved as JPEG."""
    spec, rows = clean.spec, rows[: round(FILES_SHARE * len(clean))]
    if clean.files is None or not len(rows):
        return
    first = np.array(pictures.full_size(clean.files[rows[0]], spec).shape[:2])
    if np.all(first <= spec.shape[:2]):
        return
    # All get one size, so that the attack compiles once. Only the perturbation is kept, so their shapes hardly matter.
    size = np.clip(first, spec.shape[:2], np.multiply(MAX_FILE_SCALE, spec.shape[:2])).tolist()
    jpeg = JpegPGD(0.75 * recipe.budget, 85, steps=8, step_size=0.25, confidence=recipe.margin / 2)
    with progress("Attacking files at their own size", len(rows), verbose) as advance:
        files = np.empty((len(rows), *size, spec.unit_shape[2]), np.uint8)
        for picture, file in zip(files, clean.files[rows], strict=True):
            picture[:] = np.round(255 * tf.image.resize(pictures.full_size(file, spec), size, antialias=True))
        attacked = ThroughResize(jpeg)(target, files, clean.labels[rows], spec=spec, on_batch=advance)
    step = chunk_size(size)
    added = [
        spec.preprocessing.apply(
            np.float32(attacked[start : start + step]) - files[start : start + step], spec.shape[:2]
        )
        for start in range(0, len(rows), step)
    ]
    yield "ThroughResize", rows, (np.concatenate(added) / 255).astype(np.float16)
