"""The commands that use a model: sample, convert, edit and export."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from scm.cli.options import (
    Batch,
    Guidance,
    Label,
    Precision,
    Seed,
    Solver,
    Source,
    Steps,
    Trust,
    apart,
    check_sample_count,
    opened,
)
from scm.errors import require

Cond = Annotated[Path | None, Option(help="An .npy, .npz or CSV, a picture, or a folder of them.")]


def sample(
    source: Source,
    steps: Steps = None,
    n: Annotated[
        int | None, Option(help="How many; by default 64, or 4 a prompt, or 1 a cond.", callback=check_sample_count)
    ] = None,
    seed: Seed = 0,
    label: Label = None,
    prompt: Annotated[list[str] | None, Option(help="What to draw; the samples take several in turn.")] = None,
    cond: Cond = None,
    out: Annotated[Path, Option(help="A .png (a grid), an .npz, or a folder (a PNG each).")] = Path("samples.png"),
    guidance: Guidance = None,
    interpolate: Annotated[int | None, Option(metavar="SEED", help="Walk from --seed to this seed.")] = None,
    solver: Solver = None,
    precision: Precision = "auto",
    batch: Batch = None,
    trust_code: Trust = False,
) -> None:
    """Draw samples."""
    from scm.data import pairing
    from scm.data.cond_files import read_cond_file
    from scm.data.dataset import format_counts
    from scm.models.sampler import Job
    from scm.reporting import samples
    from scm.runtime import processes
    from scm.runtime.console import counted, say

    out = apart(out, source, adds_images=out.is_dir() or out.suffix.lower() not in (".png", ".npz"))
    model = opened(source, trust_code).for_solver(solver)
    given = None
    cond_names = []
    if cond:
        require(model.info.form.cond, "this model takes no cond")
        inside = out.resolve().is_relative_to(cond.expanduser().resolve())
        require(not inside, f"--out {out} would replace or join the cond in {cond}: choose another --out")
        cond_file = read_cond_file(cond, model.info.form.cond)
        given = cond_file.values
        cond_names = cond_file.get_names(len(pairing.given(given, model.info.form.cond)))
        skipped = f". Passed over: {format_counts(cond_file.skipped)}" if cond_file.skipped else ""
        say(f"Read {counted(len(cond_names), 'cond')} from {cond}{skipped}")
    if n is None:
        n = 4 * len(prompt) if prompt else model.usual_count(given)
    options: dict[str, Any] = {"label": label, "prompt": prompt, "guidance": guidance, "solver": solver}
    job = Job(model, n, steps, seed, cond=given, precision=precision, interpolate=interpolate, **options)
    samples.write(job, out, batch, columns=None if interpolate is None else min(n, 16), cond_names=cond_names)
    say(f"Wrote {n:,} samples, of {counted(len(model.times(steps)), 'step')} each, to {out}")
    processes.finish()


def convert(
    source: Annotated[str, Argument(help="A diffusers DDPM (a folder or a Hub id), or an EDM or EDM2 .pkl.")],
    out: Annotated[Path, Option(help="The model folder to make.")],
) -> None:
    """Turn a DDPM or an EDM snapshot into a TrigFlow model."""
    from scm.models.convert import convert_with_summary
    from scm.runtime.files import check_unused

    out = out.expanduser()
    check_unused(out)
    model, summary = convert_with_summary(opened(source, False))
    model.save(out)
    print(f"Wrote {out}; {summary}.")


def edit(
    source: Source,
    image: Annotated[Path, Argument(help="An image, or a folder of them.")],
    task: Annotated[str, Option(help="inpaint, colorize, upscale or stroke.")],
    out: Annotated[Path, Option(help="A .png, or a folder if IMAGE is one.")],
    mask: Annotated[Path | None, Option(help="For inpaint: white is what to fill.")] = None,
    steps: Annotated[int | None, Option(help="Network calls; by default 16, or 2 for stroke.")] = None,
    strength: Annotated[
        float | None, Option(help="For stroke: near 0 keeps the sketch, 1 nothing; 0.7 by default.")
    ] = None,
    seed: Seed = 0,
    label: Label = None,
    cond: Cond = None,
    guidance: Guidance = None,
    trust_code: Trust = False,
) -> None:
    """Inpaint, colourise, upscale, or turn a sketch into a picture."""
    from scm.reporting.edits import edit_files
    from scm.runtime.console import counted

    model = opened(source, trust_code)
    out = apart(out, source, adds_images=True)
    options = {"steps": steps, "strength": strength, "seed": seed, "label": label, "guidance": guidance}
    count = edit_files(model, image.expanduser(), task, out, mask and mask.expanduser(), cond=cond, **options)
    print(f"Wrote {counted(count, 'image')} to {out}")


def export(
    source: Source,
    out: Annotated[Path, Option(help="The .onnx file, or the pipeline's folder, to write.")],
    form: Annotated[Literal["onnx", "diffusers"], Option("--format", help="What to write.")] = "onnx",
    steps: Steps = None,
    trust_code: Trust = False,
) -> None:
    """Write a model as ONNX, or as a diffusers pipeline. An ONNX file holds the whole sampler."""
    from scm.models import export, stock

    if form == "diffusers":
        keywords = stock.export(opened(source, trust_code), apart(out, source), steps)
        return print(f"Wrote {out}. Call it with the keywords in {stock.CALL}: {json.dumps(keywords)}")
    require(out.suffix.lower() == ".onnx", f"--out must end in .onnx, and is {out}; a folder needs --format diffusers")
    inputs = export.export(opened(source, trust_code), apart(out, source), steps)
    shapes = "; ".join(f"{name}: {' x '.join(map(str, shape))}" for name, shape in inputs.items())
    print(f"Wrote {out}, with the inputs {shapes}")
