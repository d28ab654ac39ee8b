"""Self-contained pages: Jinja templates, with plots and pictures inside them."""

import base64
import io
import math
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from scm.reporting.fonts import find_font
from scm.reporting.model_card import find_generated_image
from scm.runtime.files import MARK, replacing

Curves = Mapping[str, Iterable[tuple[float, float | None]]]


def render(template: str, **values: Any) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

    pages = Environment(
        loader=PackageLoader("scm.reporting"),
        autoescape=select_autoescape(),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return pages.get_template(template).render(mark=MARK, **values)


def inline(image: Image.Image) -> str:
    image.save(buffer := io.BytesIO(), format="PNG")
    return _address(buffer.getvalue())


def _address(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def grid_of(model: Path) -> str | None:
    """The samples that a model's folder has for its card."""
    path = find_generated_image(model) or model / "samples.png"
    return _address(path.read_bytes()) if path.exists() else None


def axes_with(curves: Curves, x: str, y: str, log: bool = False, ordered: bool = False) -> Any:
    """Matplotlib axes with a line for each name. `ordered` lines take their colours from a scale."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    axes = Figure(figsize=(6.4, 3.4), dpi=150).add_subplot(xlabel=x, ylabel=y)
    lines = []
    positive = False
    for index, points in enumerate(curves.values()):
        xs, ys = zip(*[(a, math.nan if b is None else b) for a, b in points] or [(math.nan, math.nan)])
        colour = colormaps["viridis"](index / len(curves)) if ordered else f"C{index}"
        style: dict[str, Any] = {
            "marker": "o" if len(xs) < 16 else "",
            "markersize": 3,
            "linestyle": "--" if index > 9 else "-",
        }
        lines += axes.plot(xs, ys, color=colour, linewidth=1.4, **style)
        positive |= any(value > 0 for value in ys)
    if log and positive:
        _make_logarithmic(axes)
    axes.grid(alpha=0.25)
    legend = axes.legend(lines, [""] * len(lines), loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
    for number, (line, text, name) in enumerate(zip(lines, legend.get_texts(), curves), 1):
        if font_path := find_font(name):  # a user's name is never a formula
            text.set(text=textwrap.fill(name, 28), parse_math=False, fontproperties=Path(font_path), fontsize=9)
        else:
            text.set(text=f"[{number}]")
            line.set_label(f"[{number}] {name}")
    return axes


def _make_logarithmic(axes: Any) -> None:
    from matplotlib.ticker import LogFormatter

    class Plain(LogFormatter):
        """The usual ticks are labelled, as 0.3 and not as a power of ten."""

        def __call__(self, x: float, pos: int | None = None) -> str:
            return super().__call__(x, pos) and f"{x:g}"

    axes.set_yscale("log")
    axes.yaxis.set(major_formatter=Plain(), minor_formatter=Plain(minor_thresholds=(1.5, 0.4)))


@dataclass(frozen=True)
class Plot:
    title: str
    axes: Any
    note: str = ""

    def list_legend_keys(self) -> list[str]:
        """The names that the legend shows as numbers, because no installed font can draw them."""
        return self.axes.get_legend_handles_labels()[1]

    def inline(self) -> str:
        figure = self.axes.figure
        box = figure.get_tightbbox().padded(0.1)  # `bbox_inches="tight"` would draw it twice
        figure.savefig(buffer := io.BytesIO(), format="png", bbox_inches=box)
        return _address(buffer.getvalue())

    def save(self, path: Path) -> None:
        """As a PDF, with TrueType fonts, since many venues refuse Type 3."""
        from matplotlib import rc_context

        with replacing(path) as partial, rc_context({"pdf.fonttype": 42}):
            self.axes.figure.savefig(partial, format="pdf", bbox_inches="tight", metadata={"Creator": MARK})
