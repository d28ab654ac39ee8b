"""The benchmark's data, at 16 pixels. `letters` is kept out of all tuning."""

from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

SIDE = 16
LETTERS = "ABEGKMRSag"
FONTS = (
    "DejaVuSans",
    "DejaVuSans-Bold",
    "DejaVuSerif",
    "DejaVuSerif-BoldItalic",
    "DejaVuSansMono-Oblique",
    "STIXGeneralBol",
)


def sources(home: Path, cifar10: Path | None, held_out: bool) -> dict[str, str]:
    if held_out:
        path = home / "letters.npz"
        if not path.exists():
            np.savez(path, **letters(20_000))
        return {"letters": str(path)}
    return {"shapes": "shapes", "fashion-mnist": "fashion-mnist"} | ({"cifar10": str(cifar10)} if cifar10 else {})


def letters(count: int) -> dict[str, np.ndarray]:
    """One dark letter each, in any font, size, place and tilt, on a ground that fades between two light colours."""
    rng = np.random.RandomState(0)
    folder = Path(matplotlib.get_data_path(), "fonts/ttf")
    fonts = [ImageFont.truetype(folder / f"{name}.ttf", size) for name in FONTS for size in (44, 50, 56)]
    labels = rng.randint(len(LETTERS), size=count)
    images = np.empty((count, SIDE, SIDE, 3), np.uint8)
    for row, label in enumerate(labels):
        mask = Image.new("L", (4 * SIDE, 4 * SIDE))
        place = tuple(2 * SIDE + rng.uniform(-6, 6, 2))
        ImageDraw.Draw(mask).text(place, LETTERS[label], 255, fonts[rng.randint(len(fonts))], anchor="mm")
        cover = np.asarray(mask.rotate(rng.uniform(-25, 25), Image.Resampling.BILINEAR).reduce(4))[..., None] / 255
        ground = np.linspace(*rng.uniform(140, 255, (2, 3)), SIDE)[:, None]
        images[row] = (ground + cover * (rng.uniform(0, 100, 3) - ground)).round()
    return {"images": images, "labels": labels}
