"""Every setting of a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, Literal

from scm.data.dataset import DataSettings
from scm.errors import require
from scm.nets import NETS, NetSettings, PipelineSettings, UNetSettings, net_settings
from scm.objectives import ConsistencyLoss, ObjectiveSettings, objective_settings
from scm.optimizing.averages import EMASettings
from scm.optimizing.schedule import OptimizerSettings
from scm.runtime import processes
from scm.runtime.hardware import Precision
from scm.runtime.settings import Auto, Facts, Steps, parse, plain, setting
from scm.sampling.procedures import T_REFINE


@dataclass(frozen=True)
class EvalSettings:
    every: Auto | int = setting(
        "auto", "steps between scores; `auto` is a tenth of the run, 100 at least", least=0, inherited="if off"
    )
    n: Auto | int = setting("auto", "samples a score; `auto` is 50,000 for inception, else a few", least=8)
    steps: Auto | tuple[int, ...] = setting("auto", "sampling steps; the last decides the best model", least=1)
    features: Literal["auto", "inception", "dinov2", "random", "raw"] = setting(
        "auto", "`auto` needs no download, unless `weights` or statistics in `data` imply a network"
    )
    weights: str | None = setting(None, "a local copy of the feature network's weights", path=True)
    metrics: tuple[Literal["fd", "kid", "is", "pr"], ...] = setting(("fd",), "`pr` is precision and recall")
    data: str | None = setting(
        None, "the source or statistics `.npz` to compare with; null is the training data", path=True
    )
    reference_count: int | None = setting(None, "how many real samples a score embeds; null is all", least=8)
    guidance: float | None = setting(None, "the guidance scale of the samples", least=0)


@dataclass(frozen=True)
class LoRASettings:
    rank: int | None = setting(
        None, "train a LoRA of a pipeline's network; null trains all its weights", least=1, most=1024
    )


def group(make: Any, **facts: Any) -> Any:
    """A section of keys, with the facts that hold for all of them."""
    return field(default_factory=make, metadata={"facts": facts})


@dataclass(frozen=True)
class Config:
    out: str = setting("runs/RECIPE", "the run folder; the same command again resumes it", free=True, path=True)
    seed: int = setting(0, "of the weights, the data's order and all noise", least=0, inherited="always")
    steps: int = setting(10_000, "of the optimiser", least=1, free=True)
    minutes: float | None = setting(None, "how long all stages take together; it sets their `steps`", above=0)
    fit: bool = setting(False, "choose a U-Net's size, `batch`, `lr` and the length for the device and the data")
    batch: int = setting(64, "samples a step, over all devices", least=1)
    micro_batch: Auto | int = setting(
        "auto", "the most that one device holds at once", least=1, free=True, inherited="always"
    )
    lr: Auto | float = setting(
        1e-3, "the learning rate, at its height; for a pipeline, `auto` is 1e-5, or 1e-4 for a LoRA", above=0
    )
    precision: Precision = setting(
        "auto", "of activations; `auto` is half where that is faster", free=True, inherited="always"
    )
    compile: Auto | bool = setting(
        "auto", "compile each block; `auto` does where the run repays it", free=True, inherited="always"
    )
    kernels: bool = setting(
        True, "on a GPU, use each Triton kernel where it wins its trial", free=True, inherited="always"
    )
    cuda_graph: Auto | bool = setting(
        "auto", "replay the step as a CUDA graph; `auto` does where that is faster", free=True, inherited="always"
    )
    shard: Auto | bool = setting(
        "auto",
        "spread the weights and their state over the processes, by FSDP2; `auto` does if they would not fit one device",
        free=True,
        inherited="always",
    )
    init_from: str | None = setting(None, "a model to start from, or a recipe that is trained first", path=True)
    teacher: str | None = setting(None, "a model or recipe to distil; null is `init_from`", path=True)
    trust_code: bool = setting(
        False, "let those models import the network class that they name", free=True, inherited="always"
    )
    t_refine: float = setting(
        T_REFINE,
        "the time of the model's second call, up to 0.8 of its first; a low one only mends what the first made",
        above=0,
        most=1.25,
        free=True,
    )
    log_every: int = setting(50, "steps between lines of `metrics.jsonl`; 0 is never", least=0, free=True)
    checkpoint_every: Auto | int = setting("auto", "`auto` goes by the clock; 0 is only at the end", least=0, free=True)
    preview_every: Auto | Steps = setting(
        "auto",
        "between grids in `samples/`; `auto` is a quarter of the run, 100 at least; 0 is never",
        least=0,
        free=True,
        inherited="if off",
    )
    trackers: tuple[str, ...] = setting(
        (), "accelerate's, such as `tensorboard` or `wandb`", free=True, inherited="unless set"
    )
    data: DataSettings = group(DataSettings, inherited="always")
    net: NetSettings = group(UNetSettings, inherited="always")
    lora: LoRASettings = group(LoRASettings)
    objective: ObjectiveSettings = group(ConsistencyLoss.Settings)
    time: dict[str, Any] = group(dict)
    optimizer: OptimizerSettings = group(OptimizerSettings)
    ema: EMASettings = group(EMASettings)
    eval: EvalSettings = group(EvalSettings, free=True)
    pretrain: dict[str, Any] = group(dict)

    @property
    def in_place(self) -> bool:
        """Whether the network is a pipeline's own."""
        return isinstance(self.net, PipelineSettings)

    @property
    def sharded(self) -> bool:
        return self.shard is True and processes.count() > 1

    @property
    def runs_users_code(self) -> bool:
        return ":" in self.net.name or ":" in self.objective.name


PLAIN_SECTIONS = {
    "data": DataSettings,
    "lora": LoRASettings,
    "optimizer": OptimizerSettings,
    "ema": EMASettings,
    "eval": EvalSettings,
}
SECTIONS = [entry.name for entry in fields(Config) if "doc" not in entry.metadata]


@cache
def facts(key: str) -> Facts:
    """Of a dotted key. Those of a first stage, under `pretrain.`, are the same."""
    while key.startswith("pretrain."):
        key = key.removeprefix("pretrain.")
    part, _, name = key.partition(".")
    found = _declared(Config, part)
    for section_name, cls in [*PLAIN_SECTIONS.items(), *(("net", net) for net in NETS.values())]:
        if section_name == part:
            found = found | _declared(cls, name)
    return Facts(**found)


def _declared(cls: Any, name: str) -> dict[str, Any]:
    return next((entry.metadata.get("facts", {}) for entry in fields(cls) if entry.name == name), {})


def is_free(key: str) -> bool:
    """Whether a resume may change it. A first stage is over by then, so it cannot grow longer."""
    return facts(key).free and not key.endswith("pretrain.steps")


def flatten(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one with dotted keys. A mapping that is an argument of the user's network stays whole."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping) and not name.removeprefix("pretrain.").startswith("net."):
            inner = flatten(value, f"{name}.")
        elif name in SECTIONS and value is None:
            inner = {}
        else:
            inner = {name: value}
        require(not inner.keys() & flat.keys(), f"the key {', '.join(inner.keys() & flat.keys())} is given twice")
        flat |= inner
    return flat


def section(flat: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key.removeprefix(f"{name}."): value for key, value in flat.items() if key.startswith(f"{name}.")}


def to_config(flat: Mapping[str, Any]) -> Config:
    for name in SECTIONS:
        hint = {"data": "source", "lora": "rank", "eval": "KEY", "pretrain": "KEY"}.get(name, "name")
        require(name not in flat, f"{name} is a group of settings: write {name}.{hint}={flat.get(name)}")
    top = {key: value for key, value in flat.items() if key.partition(".")[0] not in SECTIONS}
    known = [f"{name}.{entry.name}" for name, cls in PLAIN_SECTIONS.items() for entry in fields(cls)]
    known += [f"{name}.name" for name in ("net", "objective", "time")] + ["pretrain.steps"]
    parts: dict[str, Any] = {name: parse(cls, section(flat, name), f"{name}.") for name, cls in PLAIN_SECTIONS.items()}
    parts["net"] = net_settings(section(flat, "net"))
    parts["objective"] = objective_settings(section(flat, "objective"))
    parts["time"] = section(flat, "time")
    parts["pretrain"] = section(flat, "pretrain")
    return parse(Config, top | parts, also=known)


def defaults(config: Config) -> dict[str, Any]:
    """Every key's default, with the network and the objective that `config` names."""
    return flatten(plain(to_config({"net.name": config.net.name, "objective.name": config.objective.name})))
