"""Made-up data. Each side draws its own, as two loaders shuffle differently."""

import numpy as np

BATCH, BATCHES, EPOCHS = 8, 6, 4
CLASSES, WORDS, LENGTH = 5, 50, 12


def images(seed):
    random = np.random.default_rng(seed)
    pixels = random.integers(0, 256, (BATCH * BATCHES, 3, 24, 24)).astype(np.float32)
    return pixels, random.integers(0, CLASSES, BATCH * BATCHES)


def sentences(seed):
    tokens = np.random.default_rng(seed).integers(0, WORDS, (BATCHES * EPOCHS, BATCH, LENGTH + 1))
    return [(batch[:, :-1].copy(), batch[:, 1:].copy()) for batch in tokens]


def scenes(seed):
    """An image and some measurements, with a map to predict and a class."""
    random = np.random.default_rng(seed)
    shapes = (BATCH, 2, 8, 8), (BATCH, 6), (BATCH, 1, 8, 8)
    return [
        (*(random.normal(size=shape).astype(np.float32) for shape in shapes), random.integers(0, CLASSES, BATCH))
        for _ in range(BATCHES * EPOCHS)
    ]


class Mistakes(frozenset):
    def __call__(self, name, right, wrong):
        return wrong if name in self else right
