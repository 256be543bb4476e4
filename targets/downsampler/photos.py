"""Grey crops of photos that ship inside scikit-image, whose `skimage.data` documents each one's credit."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

NAMES = ("camera.png", "ihc.png", "astronaut.png", "coffee.png", "chelsea.png")


def load_crops(size: int, training: int, validation: int) -> tuple[np.ndarray, np.ndarray]:
    """The same for every seed: training crops from each photo's left three quarters, validation from the rest."""
    folder = Path(find_spec("skimage").origin).parent / "data"
    photos = [np.asarray(Image.open(folder / name).convert("L"), np.float32) / 255 for name in NAMES]
    left, right = zip(*(np.hsplit(photo, [photo.shape[1] * 3 // 4]) for photo in photos))  # noqa: B905  Ascend hosts often run Python 3.9
    random = np.random.default_rng(0)
    return cut(left, size, training, random), cut(right, size, validation, random)


def cut(photos: tuple[np.ndarray, ...], size: int, count: int, random: np.random.Generator) -> np.ndarray:
    crops = np.empty((count, 1, size, size), np.float32)
    for index in range(count):
        photo = photos[index % len(photos)]
        top, left = (random.integers(length - size + 1) for length in photo.shape)
        crops[index, 0] = photo[top : top + size, left : left + size]
    return crops
