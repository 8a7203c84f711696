"""Finds near-duplicate images, such as the frames of a video or the augmented copies of one picture.

An image is described by the strength of its edges at a few low spatial frequencies. That description ignores the
pixel range, brightness, contrast, mirroring and small shifts, and noise or JPEG hardly move it. It has no phase and
no colour, so it can be stored without storing the picture.
"""

import base64
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from keras_advdetect.backend.batching import in_chunks
from keras_advdetect.data.sampling import fingerprints, once
from keras_advdetect.data.sources import Source

# Stored hashes depend on these three, so they are part of the file format.
FREQUENCIES = 8  # along each axis, in cycles across the image
TAPER = 0.25  # the share of each side that fades out, so that what a shift brings in at the border counts little
LEVELS = 700  # scales the entries of a unit-length descriptor to bytes

# The radii are the largest that join under 0.5% of 6,000 distinct images of MNIST, Fashion-MNIST or CIFAR-10.
LOCAL_RADIUS = 0.5  # of an estimate of the distance to the nearest distinct image
MEDIAN_RADIUS = 0.18  # of the median distance to other images: this one holds where a few scenes make up the data
MIN_RADIUS = 0.01  # absolute, for data that is all one scene
LANDMARKS = 400  # images against which those distances are measured

# A slightly larger radius joins at most 7% of up to 30,000 distinct images of those data sets. If it joins many more,
# the groups were pieces of scenes whose copies differ strongly, and a wide radius is worth its few wrong joins.
PROBE_FACTOR, MAX_SHRINKAGE, WIDE_FACTOR = 1.3, 0.85, 1.6
MAX_PROBED = 60_000  # among more images, distinct ones crowd too closely for that test

TREES = 4  # each one finds most of the near pairs, and a pair is lost only if all of them miss it
LEAF_SIZE = 1024  # images that are compared with each other directly


class LeftOut(NamedTuple):
    """How many images were left out, by what they are copies or near copies of."""

    fitting: int = 0
    calibration: int = 0
    duplicates: int = 0

    def __str__(self) -> str:
        causes = ("used in fitting", "used in calibration", "repeating another image")
        return ", ".join(f"{count:,} {cause}" for count, cause in zip(self, causes, strict=True) if count) or "none"


def describe(images: np.ndarray) -> np.ndarray:
    """A descriptor of 128 bytes for each image. Near copies have descriptors that lie close together."""
    return np.concatenate([_describe(chunk) for chunk in in_chunks(images)])


def perceptual_hashes(images: np.ndarray) -> np.ndarray:
    """Each image's descriptor as text, which is the form that a guard's card stores."""
    return np.array([base64.b64encode(row).decode() for row in describe(images)], str)


def first_copies(descriptors: np.ndarray) -> np.ndarray:
    """For each descriptor, the first row of its group of near copies. A copy of a copy is in the same group."""
    if len(descriptors) < 2:
        return np.arange(len(descriptors))
    points = descriptors.astype(np.float32) / LEVELS
    radii = _radii(points)
    groups = _groups(points, radii)
    if len(points) <= MAX_PROBED:
        probed = _groups(points, PROBE_FACTOR * radii)
        if len(np.unique(probed)) < MAX_SHRINKAGE * len(np.unique(groups)):
            return _groups(points, WIDE_FACTOR * radii)
    return groups


def first_copies_in(source: Source) -> np.ndarray:
    """`first_copies` for one pass over a whole data set. It holds the descriptors in memory, and not the images."""
    return first_copies(np.concatenate([_decode(()), *(describe(images) for images, _ in once(source))]))


def new_rows(
    images: np.ndarray, fitted_on: Sequence[int | str] = (), calibrated_on: Sequence[int | str] = ()
) -> tuple[np.ndarray, LeftOut]:
    """The rows of the images that are no near copy of a known image or of an earlier row, and what was left out.

    Known images are given by their perceptual hashes. Format 1 stored exact hashes, which match exact copies only.
    """
    fitted, calibrated = _decode(fitted_on), _decode(calibrated_on)
    known = len(fitted) + len(calibrated)
    first = first_copies(np.concatenate([fitted, calibrated, describe(images)]))[known:]
    if exact := [int(entry) for entry in fitted_on if str(entry).isdecimal()]:
        first[np.isin(first, first[np.isin(fingerprints(images), np.array(exact, np.uint64))])] = -1
    new = first == known + np.arange(len(images))
    in_fitting, in_either = int(np.sum(first < len(fitted))), int(np.sum(first < known))
    return np.flatnonzero(new), LeftOut(in_fitting, in_either - in_fitting, int(np.sum(~new)) - in_either)


def _decode(hashes: Sequence[int | str]) -> np.ndarray:
    rows = (base64.b64decode(str(entry)) for entry in hashes if not str(entry).isdecimal())
    return np.frombuffer(b"".join(rows), np.uint8).reshape(-1, 2 * FREQUENCIES**2)


def _describe(images: np.ndarray) -> np.ndarray:
    grey = images.astype(np.float32, copy=False)
    if grey.ndim == 4:
        grey = grey @ np.ones(grey.shape[3], np.float32)
    power = 0.0
    for edges in (np.diff(grey, axis=1), np.diff(grey, axis=2)):
        rows, columns = _fourier_basis(edges.shape[1]), _fourier_basis(edges.shape[2])
        power += np.abs(np.concatenate([rows, rows.conj()]) @ (edges @ columns.T)) ** 2
    # Mirroring swaps the positive and negative frequencies, so each such pair is sorted. The cube root of the
    # amplitude keeps the strongest few frequencies from deciding alone.
    pairs = np.sort(np.reshape(power, (len(images), 2, FREQUENCIES**2)), 1)
    values = pairs.reshape(len(images), 2 * FREQUENCIES**2) ** (1 / 6)
    values /= np.linalg.norm(values, axis=1, keepdims=True) + 1e-30
    return np.round(np.minimum(values * LEVELS, 255)).astype(np.uint8)


def _fourier_basis(length: int) -> np.ndarray:
    """The lowest frequencies under a Tukey window, one in each row."""
    position = (np.arange(length) + 0.5) / max(length, 1)
    window = np.sin(np.pi / 2 * np.minimum(np.minimum(position, 1 - position) / TAPER, 1)) ** 2
    return (window * np.exp(-2j * np.pi * np.outer(np.arange(FREQUENCIES), position))).astype(np.complex64)


def _groups(points: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """For each point, the first one that it is linked to. Two points link if each is within the other's radius."""
    count, limits, rng = len(points), radii**2, np.random.default_rng(0)
    groups = np.arange(count)
    for _ in range(TREES if count > LEAF_SIZE else 1):
        links = [np.stack([np.arange(count), groups])]
        for rows in _leaves(points, np.arange(count), rng):
            near = _squared_distances(points[rows], points[rows]) < np.minimum(limits[rows, None], limits[rows])
            # One link for each image is enough, and keeps memory linear when a whole leaf is one scene.
            links.append(np.stack([rows, rows[_first_connected(coo_array(near))]]))
        starts, ends = np.concatenate(links, 1)
        groups = _first_connected(coo_array((np.ones(len(starts), bool), (starts, ends)), (count, count)))
    return groups


def _radii(points: np.ndarray) -> np.ndarray:
    """How close a copy of each image lies. It is less where distinct images crowd together, as handwritten ones do."""
    landmarks, radii = points[np.random.default_rng(0).permutation(len(points))[:LANDMARKS]], []
    ranks = [-(-len(landmarks) // 20), len(landmarks) // 2]
    for part in np.split(points, range(LEAF_SIZE, len(points), LEAF_SIZE)):
        near, median = np.sqrt(np.sort(_squared_distances(part, landmarks), 1)[:, ranks].T)
        # The step from the median to the 5% quantile, taken once more, estimates the nearest distinct image.
        nearest = near * near / (median + 1e-12)
        radii.append(np.maximum(LOCAL_RADIUS * nearest, MEDIAN_RADIUS * median))
    return np.maximum(np.concatenate(radii), MIN_RADIUS)


def _leaves(points: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """The leaves of a random projection tree, in which near points mostly stay together."""
    if len(rows) <= LEAF_SIZE:
        yield rows
        return
    one, other = points[rng.choice(rows, 2, replace=False)]
    for half in np.array_split(rows[np.argsort(points[rows] @ (one - other), kind="stable")], 2):
        yield from _leaves(points, half, rng)


def _squared_distances(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.maximum(np.sum(some**2, 1)[:, None] + np.sum(others**2, 1) - 2 * some @ others.T, 0)


def _first_connected(graph: coo_array) -> np.ndarray:
    """For each node, the lowest node that it is connected to."""
    _, components = connected_components(graph, directed=False)
    return np.unique(components, return_index=True)[1][components]
