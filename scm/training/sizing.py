"""`fit`: the largest network that the time and the data can train, with its batch, rate and length.

It goes by arithmetic and a rough speed for each kind of device, and by no clock, so one machine always makes the same
choice. A speed that is off by half moves the best width by a fifth.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from scm.config.schema import section
from scm.nets.embedding import Signature
from scm.nets.levels import LevelSettings
from scm.runtime import processes
from scm.runtime.hardware import card_of
from scm.runtime.settings import parse
from scm.training.planning.plan import Plan
from scm.training.planning.request import Request
from scm.training.planning.resolving import PASSES_A_STEP


class Size(NamedTuple):
    samples: int  # that a run must see, over all stages, for this size to beat the one before
    width: int
    blocks: int
    batch: int
    rate: float  # times the recipe's `lr`
    small: bool  # it folds 2 x 2 pixels into one, and is too small to need dropout


SIZES = (
    Size(150_000, width=32, blocks=1, batch=32, rate=5, small=True),
    Size(300_000, width=48, blocks=1, batch=32, rate=4, small=True),
    Size(600_000, width=64, blocks=1, batch=32, rate=3, small=True),
    Size(2_000_000, width=64, blocks=2, batch=64, rate=1, small=False),
    Size(6_000_000, width=96, blocks=2, batch=128, rate=0.8, small=False),
    Size(15_000_000, width=128, blocks=2, batch=256, rate=0.7, small=False),
)
KEYS = "steps", "batch", "lr", "net.width", "net.blocks", "net.patch", "net.dropout"  # that it may choose
LONGEST = 60  # minutes, where none are given
MOST_EPOCHS = 500
UNSEEN = 50_000  # samples, of data that a dry run has not downloaded or encoded
SPEEDS = {"cpu": 5e10, "cpu, half": 1.5e11, "cuda": 1e12, "mps": 2e12}  # FLOP/s of a core, an SM, or Apple's whole GPU


def sized(plan: Plan, request: Request, device: torch.device) -> dict[str, Any]:
    """Overrides for `plan`, which has the recipe's own size. No key that the user has set is among them."""
    own = request.own
    stages = plan.stages()
    enough = max(SIZES[0].samples, MOST_EPOCHS * (len(plan.data) or UNSEEN))
    chosen: dict[str, Any] = {}
    batches = {key: stage.config.batch for key, stage in stages.items()}
    *_, earliest = stages.values()
    if isinstance(plan.config.net, LevelSettings) and not earliest.config.init_from:
        size = _largest(plan, request, enough, device)
        chosen = _network(size, request, plan)
        for key, stage in stages.items():
            prefix = key.removesuffix("steps")
            batches[key] = own.get(f"{prefix}batch", max(size.batch, processes.count()))
            chosen |= {f"{prefix}batch": batches[key], f"{prefix}lr": size.rate * float(stage.config.lr)}
            if size.small:
                chosen[f"{prefix}net.dropout"] = 0.0
    usual = {key: stage.config.steps for key, stage in stages.items()}
    factor = enough / sum(usual[key] * batches[key] for key in stages)
    if "steps" in own:
        factor = own["steps"] / request.beneath.get("steps", own["steps"])
    chosen |= {key: max(1, round(factor * steps)) for key, steps in usual.items()}
    return {key: value for key, value in chosen.items() if key not in own}


def _largest(plan: Plan, request: Request, enough: int, device: torch.device) -> Size:
    config = plan.config
    affordable = 60 * (config.minutes or LONGEST) * _speed(device, config.precision)
    signature = plan.info.signature

    def is_trainable(size: Size) -> bool:
        keys = request.values | _network(size, request, plan)
        return size.samples <= min(enough, affordable / step_flops(_fitted(plan, keys), signature))

    return [SIZES[0], *filter(is_trainable, SIZES)][-1]


def _network(size: Size, request: Request, plan: Plan) -> dict[str, Any]:
    own = request.own
    chosen = {"net.width": own.get("net.width", size.width), "net.blocks": own.get("net.blocks", size.blocks)}
    net = _fitted(plan, request.values | chosen)
    channels, height, width = plan.info.form.shape
    shaped = own.keys() & {"net.patch", "net.multipliers", "net.attention"}
    folds = height % 2 == width % 2 == 0 and height >= 16 and 4 * channels <= net.width
    return chosen | ({"net.patch": 2} if size.small and net.patch == 1 and folds and not shaped else {})


def _fitted(plan: Plan, keys: Mapping[str, Any]) -> Any:
    net: Any = parse(type(plan.config.net), section(keys, "net"))
    return net.fitted(plan.info.signature)


def step_flops(net: LevelSettings, signature: Signature) -> float:
    """For one sample, from the 3 x 3 convolutions that a level has."""
    _, height, width = signature.shape
    pixels = height * width / int(net.patch) ** 2
    areas = sum(channels**2 * pixels / 4**level for level, (channels, _) in enumerate(net.levels(signature)))
    return PASSES_A_STEP * (5 * net.blocks + 7) * 2 * 9 * areas


def _speed(device: torch.device, precision: str) -> float:
    if device.type == "cpu":
        one = SPEEDS["cpu" if precision == "fp32" else "cpu, half"] * torch.get_num_threads()
    else:
        one = SPEEDS[device.type] * card_of(device).processors
    return sum(processes.gather(one))
