"""From a `MODEL` to a model: a run folder, `RUN@STEP`, a model folder, a pipeline, an EDM snapshot or a Hub id."""

import re
from dataclasses import replace
from pathlib import Path

import torch

from scm.errors import explained, require
from scm.models import edm, pipeline, standing, storage
from scm.models.edm_pickle import is_edm_snapshot
from scm.models.info import Info
from scm.models.model import Model
from scm.models.snapshots import Snapshots
from scm.models.standing import Meant
from scm.nets import PipelineSettings
from scm.runtime import hub, pretrained
from scm.runtime.console import say
from scm.runtime.hardware import best_device, choose_precision


def is_hub_id(name: str) -> bool:
    """By its spelling alone."""
    is_path = name.startswith("runs/") or is_edm_snapshot(name)
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not is_path


def split(source: str | Path) -> tuple[Path, int | None]:
    """The folder and the step of `RUN@STEP`. A folder that has such a name means itself."""
    path = Path(source).expanduser()
    parts = None if path.exists() else re.fullmatch(r"(.+)@([0-9][0-9,_]*)", str(path))
    return (Path(parts[1]), int(re.sub("[,_]", "", parts[2]))) if parts else (path, None)


def is_local(source: str | Path) -> bool:
    return split(source)[0].exists()


def locate(source: str | Path) -> Path:
    return find(source).folder


def find(source: str | Path) -> Meant:
    """The folder that holds the model's files and, if that is a run's best model, why. Or an EDM snapshot's file."""
    path, step = split(source)
    if not path.exists():
        require(is_hub_id(str(source)), f"no such model: {source}")
        return Meant(_download(str(source)))
    folder = path.parent if path.name in ("config.json", "model.safetensors") else path
    if (folder / "model" / "config.json").exists():
        return standing.meant(folder) if step is None else standing.at_step(folder, step)
    require(not (folder / "config.yaml").exists(), f"the run {source} has not saved a model yet")
    require(step is None, f"{path} is no run's folder, so it has no step {step}")
    if is_edm_snapshot(path):
        return Meant(path)
    require((folder / "config.json").exists() or pipeline.is_pipeline(folder), f"{source} is not a run or model folder")
    return Meant(folder)


def _download(repository: str) -> Path:
    """Of most pipelines, only the settings: their parts come as they are needed."""
    with explained(f"{repository} is no folder here, and the Hub did not give it"):
        folder = hub.download_configs(repository)
        if not pipeline.is_pipeline(folder):
            hub.download_files(repository, ["model.safetensors", "vae/*.safetensors"])
        elif pipeline.is_plain_ddpm(folder):
            pretrained.download(repository, pretrained.place(folder, "unet"))
    return folder


def load(
    source: str | Path,
    device: torch.device | str | None = None,
    trust_code: bool | str = False,
    *,
    compile: bool = False,
) -> Model:
    """Open a model, on the best device by default. `trust_code` lets it import a user's own network.

    With `compile`, the first `sample` call at each batch size compiles the sampler, and later calls have low latency.
    """
    device = torch.device(device or best_device())
    folder, why, snapshot = find(source)
    if why:
        say(why)
    if is_edm_snapshot(folder):
        model = edm.load_snapshot(folder)
    elif not pipeline.is_pipeline(folder):
        model = Model.open(folder, trust_code)
    elif pipeline.is_plain_ddpm(folder):
        model = pipeline.open_ddpm(folder)
    else:
        model = pipeline.open_described(describe_in_place(source, PipelineSettings(), choose_precision("auto", device)))
    if snapshot:
        model.put(Snapshots(folder.parent).at(snapshot))
        model.info = replace(model.info, times={})  # which were tuned for other weights
    model.info = _credited(model.info, source, folder)
    if compile:
        model.compiled_samplers = {}
    return model.to(device)


def _credited(info: Info, source: str | Path, folder: Path) -> Info:
    """A model that is trained from this one names it, if it is public, and else what this one came from."""
    if is_local(source) and not pipeline.is_pipeline(folder):
        return info
    found = {"base_model": None if is_local(source) else str(source), "license": pretrained.licence(folder)}
    return replace(info, credit={key: value for key, value in found.items() if value})


def describe_in_place(source: str | Path, settings: PipelineSettings, precision: str) -> Info:
    """A pipeline, or a model that was made from one. No weights are read."""
    folder = locate(source)
    advice = "use a recipe such as cifar10-scd or imagenet64-scd"
    require(
        not is_edm_snapshot(folder), f"this recipe is for a diffusers pipeline: for the snapshot {source}, {advice}"
    )
    if not pipeline.is_pipeline(folder):
        info = storage.read_info(folder)
        require(info.lineage, f"{source} has a network of scm's own, and this recipe is for a diffusers pipeline")
    elif is_local(source):
        info = pipeline.described(str(folder.resolve()), None, settings, precision)
    else:
        info = pipeline.described(str(source), folder.name, settings, precision)
    return _credited(info, source, folder)


def open_in_place(source: str | Path, info: Info) -> Model:
    """What `describe_in_place` has told of, on the CPU."""
    return pipeline.open_described(info) if info.lineage and info.lineage.rank == 0 else load(source, "cpu")
