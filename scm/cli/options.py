"""What the commands that take a model share: options, opening the model, and where an output may go."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from scm.data.limits import MAX_SAMPLE_COUNT
from scm.errors import require

Source = Annotated[
    str, Argument(metavar="MODEL", help="A run folder, RUN@STEP, a model folder, an EDM .pkl or a Hugging Face id.")
]
Steps = Annotated[
    int | None, Option(help="Network calls; by default 2, 4 for most pipelines' students, or 32 for a diffusion model.")
]
Seed = Annotated[int, Option(help="Of the noise.")]
Label = Annotated[str | None, Option(help="A class, by number or name; in the data's shares if left out.")]
Guidance = Annotated[float | None, Option(help="The scale of classifier-free guidance.")]
Solver = Annotated[str | None, Option(help="dpm or ddim, for a diffusion model or a flow map; jumps, for a flow map.")]
Precision = Annotated[str, Option(help="auto, fp32, bf16 or fp16.")]
Batch = Annotated[int | None, Option(help="Samples at once; it does not change them.")]
Trust = Annotated[bool, Option("--trust-code", help="Let the model import the network class that it names.")]
Data = Annotated[str | None, Option(help="The source to compare with; by default the training data.")]
Paired = Annotated[str | None, Option(help="The folder of pictures that go with --data, as data.cond.")]
Weights = Annotated[str | None, Option(help="A local copy of the feature network's weights.")]
Features = Annotated[str | None, Option(help="As for eval; by default, ones that need no download.")]


def check_sample_count(sample_count: int | None) -> int | None:
    """The callback of an `--n` option. It runs before the model is loaded."""
    is_valid = sample_count is None or sample_count <= MAX_SAMPLE_COUNT
    require(is_valid, f"--n must be at most {MAX_SAMPLE_COUNT:,}, not {sample_count}")
    return sample_count


def opened(source: str, trust_code: bool) -> Any:
    from scm.models.loading import load
    from scm.runtime import hardware, processes

    hardware.tune_process()
    return load(source, processes.start(), trust_code)


def apart(out: Path, source: str, adds_images: bool = False) -> Path:
    """An input is never an output, and pictures that would be read as data do not go into the data's folder."""
    from scm.models.loading import is_local, locate
    from scm.models.standing import record

    out = out.expanduser()
    if not is_local(source):
        return out
    home = locate(source).resolve()
    inside = out.resolve().is_relative_to(home) and out.exists()
    require(not inside, f"--out {out} would overwrite a part of the model")
    named = filter(None, map(record(home.parent).get, ("data", "reference", "cond")))
    for data in filter(lambda name: Path(name).is_absolute(), named):  # the others are built in
        same = out.exists() and Path(data).exists() and out.samefile(data)
        require(not same, f"--out {out} is the data of this run: choose another --out")
        joins = adds_images and out.resolve().is_relative_to(data) and not out.resolve().is_relative_to(home.parent)
        require(
            not joins, f"--out {out} would join this run's data in {data}: choose a place outside it, or in the run"
        )
    return out
