"""`scm timesteps`."""

import json
import math
from itertools import combinations
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from scm.errors import require, unknown

LEVELS = (0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99)


def compare(
    specs: Annotated[list[str], Argument(metavar="SPEC...", help="Such as uniform or shift:shift=3,scale=1.5.")],
    boundary: Annotated[float, Option(metavar="U", help="The flow time above which to give the share.")] = 0.875,
    share: Annotated[float | None, Option(help="Solve for the shift that puts this fraction above it.")] = None,
    axis: Annotated[str, Option(help="Of the quantiles and the plot: t, u or logsnr.")] = "t",
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the densities: .png, .svg or .pdf.")] = None,
    steps: Annotated[int, Option(help="Of the Euler and DPM++ grids in the plot.")] = 10,
    grid_shift: Annotated[float, Option(help="Of those grids.")] = 7.0,
    tokens: Annotated[int | None, Option(help="For each spec that depends on the resolution.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print a list with an object for each spec.")] = False,
) -> None:
    """Compare distributions over t."""
    from scm import timesteps
    from scm.timesteps import compare

    require(0 < boundary < 1, f"--boundary is a flow time between 0 and 1, not {boundary}")
    require(steps >= 1 and 0 < grid_shift < math.inf, "--steps and --grid-shift must be above 0")
    if axis not in compare.AXES:
        raise unknown("axis", axis, compare.AXES)
    built = [timesteps.from_spec(spec, tokens=tokens) for spec in specs]
    rows: list[dict[str, Any]] = []
    for spec, distribution in zip(specs, built):
        quantiles = compare.on_axis(distribution.icdf([1 - p if axis == "logsnr" else p for p in LEVELS]), axis)
        rows.append({"spec": spec, "axis": axis, "quantiles": dict(zip(map(str, LEVELS), quantiles.tolist()))})
        rows[-1] |= {"boundary": boundary, "share_above": compare.share_above(distribution, boundary), "same_as": []}
        if share is not None:
            rows[-1]["shift_for_share"] = compare.shift_for_share(distribution, boundary, share)
    for (earlier, a), (later, b) in combinations(zip(rows, built), 2):
        if compare.same(a, b):
            later["same_as"].append(earlier["spec"])
    if plot:
        _plot(dict(zip(specs, built)), axis, boundary, steps, grid_shift, plot.expanduser())
    print(json.dumps(rows, indent=2) if as_json else _table(rows, share))


def _table(rows: list[dict[str, Any]], share: float | None) -> str:
    width = max(16, *(len(row["spec"]) for row in rows))
    axis = rows[0]["axis"]
    boundary = rows[0]["boundary"]
    lines = [f"{f'quantiles of {axis}':<{width}}{''.join(f'{p:>8.0%}' for p in LEVELS)}  {f'u > {boundary}':>10}"]
    notes = []
    for row in rows:
        quantiles = "".join(f"{x:8.3f}" for x in row["quantiles"].values())
        lines.append(f"{row['spec']:<{width}}{quantiles}  {row['share_above']:10.2%}")
        notes += [f"{row['spec']} is the same distribution as {other}." for other in row["same_as"][:1]]
        if share is not None:
            notes.append(
                f"{row['spec']} has {share:.1%} above it with a further shift of {row['shift_for_share']:.4g}."
            )
    return "\n".join([*lines, "", *notes] if notes else lines)


def _plot(built: dict[str, Any], axis: str, boundary: float, steps: int, shift: float, path: Path) -> None:
    import torch

    from scm import trigflow
    from scm.reporting import pages
    from scm.runtime.files import MARK, check_replaceable, replacing
    from scm.sampling.procedures import consistency_times
    from scm.timesteps import compare
    from scm.timesteps.distribution import angle

    require(path.suffix.lower() in (".png", ".svg", ".pdf"), f"--plot must end in .png, .svg or .pdf, and is {path}")
    check_replaceable(path, "--plot")
    axes = pages.axes_with(compare.density_curves(built, axis), compare.AXES[axis], "density")
    limits = axes.get_xlim()
    top = axes.get_ylim()[1]
    line = float(compare.on_axis(angle(torch.tensor(boundary)), axis))
    axes.axvline(line, color="black", linestyle=":")
    axes.text(line, top, f"u = {boundary}", ha="center", va="bottom", fontsize=9)
    visits = {
        "ours, 2 steps": torch.tensor(consistency_times(2, trigflow.max_time())),
        f"Euler, {steps} steps, shift {shift:g}": angle(compare.euler_grid(steps, shift)),
        f"DPM++, {steps} steps, shift {shift:g}": angle(compare.dpm_grid(steps, shift)),
    }
    for row, (name, t) in enumerate(visits.items(), 1):
        points = compare.on_axis(t.clamp(max=1.57), axis).clamp(*limits)
        axes.plot(points, [-0.06 * top * row] * len(t), "|", color="black")
        axes.text(1.02, -0.06 * top * row, name, transform=axes.get_yaxis_transform(), va="center", fontsize=9)
    axes.set(xlim=limits, ylim=(-0.23 * top, top), yticks=[y for y in axes.get_yticks() if 0 <= y <= top])
    with replacing(path) as partial:
        axes.figure.savefig(partial, bbox_inches="tight", metadata={"Creator": MARK})
