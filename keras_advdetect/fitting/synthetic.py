"""Changes shaped like those of gradient-free attacks, which cost nothing to draw and hundreds of passes to find."""

import numpy as np


def structured_noise(images: np.ndarray, budgets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Unit images with stripes and blocks at the given L∞ budgets, or with a few pixels set to extremes."""
    changed = [
        (_blocks if rng.random() < 0.6 else _specks)(image, budget, rng)
        for image, budget in zip(images, budgets, strict=True)
    ]
    return np.clip(changed, 0, 1).astype(np.float32)


def _blocks(image: np.ndarray, budget: float, rng: np.random.Generator) -> np.ndarray:
    height, width, channels = image.shape
    pattern = ((1, width), (1, width), (height, 1), (1, 1))[rng.integers(4)]
    signs = np.broadcast_to(rng.choice([-1.0, 1.0], (*pattern, channels)), image.shape).copy()
    for _ in range(rng.integers(0 if pattern != (1, 1) else 10, 30)):
        side = max(1, round(min(height, width) * rng.uniform(0.2, 0.8) ** 2))
        top, left = rng.integers(height - side + 1), rng.integers(width - side + 1)
        signs[top : top + side, left : left + side] = rng.choice([-1.0, 1.0], channels)
    return image + budget * signs


def _specks(image: np.ndarray, budget: float, rng: np.random.Generator) -> np.ndarray:
    shape = image.shape if rng.random() < 0.5 else (*image.shape[:2], 1)
    hit = rng.random(shape) < np.exp(rng.uniform(np.log(0.002), np.log(0.2)))
    return np.where(hit, rng.integers(2, size=shape), image)
