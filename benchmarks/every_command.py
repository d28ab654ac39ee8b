"""Every command, in a new process, on a small input and on a large one."""

from typing import Any, NamedTuple

import numpy as np
import yaml
from PIL import Image

import scm
from benchmarks.commands import command, jpegs, python
from benchmarks.steps import HOME, Races
from benchmarks.timing import Contender
from scm.timesteps.families import FAMILIES

ONE_STEP = {"steps": 1, "init_from": None, "eval.every": 0, "preview_every": 0}


class Input(NamedTuple):
    recipe: str  # for its network
    side: int
    pictures: int  # in the data
    samples: int  # that a command makes or scores
    edits: int
    ddpm: tuple[int, ...]  # the widths of one to convert
    seeds: int  # of a study
    times: list[str]


INPUTS = {
    "small": Input("demo", 16, 200, 64, 1, (32, 32), 1, ["uniform"]),
    "large": Input("fashion-mnist", 32, 20_000, 512, 64, (128, 256, 256, 256), 8, list(FAMILIES)),
}


def races(sizes: list[str], compiled: bool) -> Races:
    torch_alone = Contender("import torch", lambda: python("-c", "import torch"))
    yield "start-up", [torch_alone, command("--help"), command("doctor")]
    for name, given in INPUTS.items():
        settings = ONE_STEP | {"data.source": _pictures(name, given), "data.size": given.side, "data.channels": 3}
        scm.train(given.recipe, settings, out=HOME / name)
        study = {"recipe": given.recipe, "seeds": list(range(given.seeds)), "grid": {"lr": [1e-3, 2e-3]}}
        study["overrides"] = settings | {"eval.every": 1, "eval.n": 16}
        (HOME / f"{name}.yaml").write_text(yaml.safe_dump(study))
        _save_ddpm(f"{name}-ddpm", given)
        words = " ".join(f"{key}={'null' if value is None else value}" for key, value in settings.items())
        n = given.samples
        lines = {
            "train, one step": f"train {given.recipe} {words} out=out",
            "sample": f"sample {name} --n {n}",
            "eval": f"eval {name} --n {n} --features random",
            "report": f"report {name} --n {n}",
            "tune": f"tune {name} --n {n}",
            "edit": f"edit {name} {jpegs(given.edits, given.side)} --task colorize --out out",
            "export": f"export {name} --out sampler.onnx",
            "convert": f"convert {name}-ddpm --out out",
            "timesteps": f"timesteps {' '.join(given.times)} --tokens 256 --plot times.png",
            "ablate, runs of one step": f"ablate {name}.yaml out=out",
        }
        yield f"a {name} input", [command(line, f"scm {title}") for title, line in lines.items()]


def _pictures(name: str, given: Input) -> str:
    (folder := HOME / f"{name}-pictures").mkdir()
    noise = np.random.default_rng(0).integers(256, size=(given.pictures, given.side, given.side, 3), dtype=np.uint8)
    for number, pixels in enumerate(noise):
        Image.fromarray(pixels).save(folder / f"{number}.jpg")
    return str(folder)


def _save_ddpm(name: str, given: Input) -> None:
    import diffusers

    D: Any = diffusers
    levels = len(given.ddpm)
    blocks = {"down_block_types": ["DownBlock2D"] * levels, "up_block_types": ["UpBlock2D"] * levels}
    net = D.UNet2DModel(given.side, block_out_channels=given.ddpm, **blocks)
    D.DDPMPipeline(net, D.DDPMScheduler()).save_pretrained(HOME / name)
