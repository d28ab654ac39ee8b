"""A key that the user gives has an effect, or is refused."""

import torch

from scm.config.schema import Config, defaults, flatten
from scm.data import captions
from scm.data.form import Form
from scm.errors import UserError
from scm.nets.levels import LevelSettings
from scm.runtime.settings import plain
from scm.training.planning.stages import Stage

Idle = dict[str, tuple[str, str]]  # a key without effect: the key that makes it so, and the reason in words


def idle(config: Config, form: Form, device: torch.device) -> Idle:
    found: Idle = {}
    for name in ("net", "objective", "optimizer", "ema"):
        part = getattr(config, name)
        for key, cause in part.idle().items():
            found[f"{name}.{key}"] = f"{name}.{cause}", f"with {name}.{cause}={getattr(part, cause)}"
    if config.objective.sampler != "consistency":
        found["t_refine"] = "objective.name", f"on a {config.objective.sampler} model"
    if config.in_place:
        found["t_refine"] = "net.name", "on a pipeline's own network, which samples at its scheduler's times"
    else:
        keys = "lora.rank", "data.captions"
        found |= dict.fromkeys(keys, ("net.name", "but on a pipeline's own network, as in the recipe distill"))
    if not config.data.captions:
        found["data.caption"] = "data.captions", "unless the network takes prompts"
    if not captions.is_prompt_file(config.data.source):
        found["data.count"] = "data.source", "unless data.source is a .txt of prompts"
    if config.in_place or not config.data.vae:
        found["data.vae_range"] = "data.vae", "without data.vae, or on a pipeline's own network"
    if not config.data.labels:
        found["data.classes"] = "data.labels", "without data.labels=true"
        if config.objective.learns_null and not (config.data.captions or form.cond):
            found["objective.label_dropout"] = found["data.classes"]
    if config.objective.references and (config.data.captions or form.cond):
        found["objective.references"] = "data.source", "where each sample has a caption or a cond of its own"
    if len(form.shape) != 3:
        cause = "data.source", "on videos" if len(form.shape) == 4 else "on vectors"
        found |= {f"objective.{key}": cause for key in config.objective.image_keys if getattr(config.objective, key)}
        if not captions.is_prompt_file(config.data.source):
            found["data.size"] = cause
    if not form.pictures and (len(form.shape) != 3 or config.data.channels != form.shape[0]):
        found["data.channels"] = "data.source", "on float data"
    for key, ours, used in ("data.mean", config.data.mean, form.mean), ("data.std", config.data.std, form.std):
        if ours and ours != used:
            found[key] = "init_from", f"since the model that the run starts from or distils fixes it at {list(used)}"
    if isinstance(net := config.net, LevelSettings):
        sides = [form.shape[1] // int(net.patch) >> level for level in range(len(net.multipliers))]
        if absent := [side for side in net.attention if side not in sides]:
            found["net.attention"] = "data.size", f"at {absent[0]}, since this network's levels have the sides {sides}"
    if not config.eval.every:
        eval_keys = "eval.data", "eval.weights", "eval.reference_count"
        found |= dict.fromkeys(eval_keys, ("eval.every", "with eval.every=0"))
    if config.trackers and not config.log_every:
        found["trackers"] = "log_every", "with log_every=0"
    if config.cuda_graph is True and device.type == "cpu":
        found["cuda_graph"] = "cuda_graph", "without a CUDA GPU"
    if config.cuda_graph is True and config.sharded:
        found["cuda_graph"] = "shard", "in a sharded run"
    if config.shard is True and not config.sharded and device.type != "meta":
        found["shard"] = "shard", "with one process"
    return found


def check(stage: Stage, config: Config, found: Idle) -> None:
    """A recipe file may spell out what holds anyway, or hold a key that an override then puts out of use."""
    request = stage.request
    usual = defaults(config) | request.beneath
    values = flatten(plain(config))
    for key, (cause, why) in found.items():
        written = key in request.written and cause not in request.given and values[key] != usual[key]
        given = key in request.given and request.given[key] is not None
        as_begun = key in stage.stored and stage.stored[key] == values[key]
        if (given or written) and key not in stage.excused and not as_begun:
            raise UserError(refusal(key, why))


def refusal(key: str, why: str) -> str:
    return f"{key} has no effect {why}: leave it out"
