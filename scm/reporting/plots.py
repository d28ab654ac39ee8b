"""Vectors and sequences as plots, beside real ones on the same axes."""

import io
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from scm.data.form import Form

MOST_DIMENSIONS = 16  # of a sequence; a wider one, such as a spectrogram, is shown as a picture
MOST_CURVES = 24


def suits(form: Form) -> bool:
    return len(form.shape) < 3 or (form.sequences and form.shape[-1] <= MOST_DIMENSIONS)


def of(samples: Tensor, form: Form, real: Tensor | None = None) -> Image.Image:
    """Of a vector, its first two values. Of a sequence, a row for each dimension."""
    from matplotlib.figure import Figure

    sides = {"samples": samples} | ({} if real is None else {"data": real})
    rows = form.shape[-1] if form.sequences else 1
    figure = Figure(figsize=(3.2 * len(sides), max(3.2, 0.9 * rows)), layout="tight")
    axes = figure.subplots(rows, len(sides), sharex=True, sharey="row", squeeze=False)
    for number, (title, x) in enumerate(sides.items()):
        axes[0, number].set_title(title if real is not None else "")
        if form.sequences:
            for plot, curves in zip(axes[:, number], x[:MOST_CURVES].numpy().T):
                plot.plot(curves, color=f"C{number}", alpha=0.5, linewidth=0.8)
        else:
            _points(axes[0, number], x.flatten(1).numpy(), f"C{number}")
    figure.savefig(buffer := io.BytesIO(), format="png")
    return Image.open(buffer)


def _points(plot: Any, points: np.ndarray, colour: str) -> None:
    if points.shape[1] == 1:
        plot.hist(points[np.isfinite(points)], bins=80, color=colour, density=True)
    else:
        plot.scatter(points[:, 0], points[:, 1], s=6, alpha=0.5, linewidths=0, color=colour)
