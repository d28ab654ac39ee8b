"""Data that the program makes itself, with a label for each sample."""

import numpy as np

SHAPES = ("circle", "square", "triangle")
COLOURS = np.array([[235, 64, 52], [250, 200, 40], [70, 200, 90], [60, 130, 245], [225, 90, 220], [60, 215, 220]])
COLOUR_NAMES = ("red", "yellow", "green", "blue", "pink", "cyan")
BACKGROUND = 24


def shapes(count: int, side: int, seed: int) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """N x 3 x side x side bytes of one coloured shape each, of any size and place, with its label and its caption."""
    rng = np.random.RandomState(seed)
    labels = rng.randint(len(SHAPES), size=count)
    hues = rng.randint(len(COLOURS), size=count)
    colours = COLOURS[hues]
    radii = rng.uniform(0.24, 0.38, count)
    centres = 0.5 + rng.uniform(-1, 1, (count, 2)) * (0.46 - radii[:, None])
    axis = (np.arange(side) + 0.5) / side
    images = np.empty((count, 3, side, side), np.uint8)
    for rows in np.array_split(np.arange(count), max(1, count * side**2 // 2**20)):
        x = axis[None, None, :] - centres[rows, 0, None, None]
        y = axis[None, :, None] - centres[rows, 1, None, None]
        r = radii[rows, None, None]
        circle = np.hypot(x, y) - r
        square = np.maximum(abs(x), abs(y)) - 0.85 * r
        triangle = np.maximum((2 * abs(x) - y - r) / np.sqrt(5), y - 0.85 * r)
        outside = np.choose(labels[rows, None, None], [circle, square, triangle])  # signed distance
        cover = np.clip(0.5 - outside * side, 0, 1)[:, None]
        images[rows] = (BACKGROUND + cover * (colours[rows, :, None, None] - BACKGROUND)).round()
    return images, labels, [f"a {COLOUR_NAMES[hue]} {SHAPES[label]}" for hue, label in zip(hues, labels)]


def ring(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Eight Gaussians of spread 0.15, on a circle of radius 2."""
    rng = np.random.RandomState(seed)
    labels = rng.randint(8, size=count)
    centres = 2 * np.stack([np.cos(labels * np.pi / 4), np.sin(labels * np.pi / 4)], axis=1)
    return centres + 0.15 * rng.randn(count, 2), labels
