"""Recipes: YAML files of settings, and the overrides that are laid over them."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from scm.config.methods import find_method_advice
from scm.config.schema import Config, facts, flatten
from scm.errors import require, unknown
from scm.nets import NETS
from scm.objectives import OBJECTIVES, objective_class
from scm.runtime import notation
from scm.runtime.settings import plain

_PACKAGE = Path(__file__).parent.parent
BUILT_IN = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"  # wheel, checkout
_PATH_NAMES = {key.rpartition(".")[2] for key in flatten(plain(Config())) if facts(key).path}
DEFAULT_NAMES = {"net": "unet", "objective": "sct"}
WHOLE = {"out", "micro_batch", "trust_code", "checkpoint_every", "ema.sigma_rel", "eval.n"}  # as in a run's config.yaml
_CONTINUOUS = ("anchor", "between", "detail", "lead", "references", "retune")
BEYOND_FORMAT_1 = {"sct": _CONTINUOUS, "scd": _CONTINUOUS, "vsd": _CONTINUOUS, "ct": ("references",)}


def read_yaml(path: Path) -> dict[str, Any]:
    """A path stays text, even if it looks like a number."""
    return notation.read_yaml(path, texts=_PATH_NAMES)


def keys_in(path: Path) -> dict[str, Any]:
    """Dotted, without `published`. The stored settings of a format-1 run keep the loss and the data that it had."""
    values = flatten({key: value for key, value in read_yaml(path).items() if key != "published"})
    if not values.keys() >= WHOLE:
        return values
    unused = {f"objective.{key}": 0 for key in BEYOND_FORMAT_1.get(str(values.get("objective.name")), ())}
    return unused | {"data.cond": None, "data.holdout": 0} | values


def is_recipe(name: str, folder: Path = BUILT_IN) -> bool:
    built_in = name in {path.stem for path in folder.glob("*.yaml")}
    return built_in or name.lower().endswith((".yaml", ".yml"))


def find(name: str, folder: Path = BUILT_IN, what: str = "recipe") -> Path:
    if not is_recipe(name, folder):
        require(not Path(name).expanduser().is_dir(), f"the folder {name} holds no run, and is no {what}")
        advice = find_method_advice(name)
        require(not advice, f"unknown {what} '{name}'; {advice}")
        raise unknown(what, name, sorted(path.stem for path in folder.glob("*.yaml")))
    path = Path(name).expanduser() if name.lower().endswith((".yaml", ".yml")) else folder / f"{name}.yaml"
    require(path.is_file(), f"no such {what}: {name}")
    return path


def beside(file: Path, name: Any) -> Any:
    """A recipe that `file` names is looked for in the same folder first."""
    near = isinstance(name, str) and name.lower().endswith((".yaml", ".yml")) and (file.parent / name).is_file()
    return str((file.parent / name).resolve()) if near else name


def layers(name: str, above: tuple[Path, ...] = ()) -> list[tuple[Path, dict[str, Any]]]:
    """Each file with its dotted keys, from the last `base` to the recipe itself."""
    path = find(name).resolve()
    require(path not in above, f"the recipe {name} is its own base")
    values = keys_in(path)
    values |= {key: beside(path, values[key]) for key in ("base", "init_from", "teacher") if key in values}
    require(values.get("base", True), f"base has no value in {name}: name a recipe, or leave it out")
    base = values.pop("base", None)
    return [*(layers(str(base), (*above, path)) if base else []), (path, values)]


def read(name: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for _, layer in layers(name):
        values = overlay(values, layer)
    return values


def overlay(values: Mapping[str, Any], overrides: Mapping[str, Any], shared: bool = False) -> dict[str, Any]:
    """A new `objective.name` or any `time.name` starts from its own defaults; a new `net.name` keeps the size.

    `shared` values were given for whichever objective comes, so a new one keeps those that it has.
    """
    _check_objective_name(str(overrides.get("objective.name", DEFAULT_NAMES["objective"])))
    kept = dict(values)
    for part in ("net", "objective", "time"):
        name = overrides.get(f"{part}.name")
        before = values.get(f"{part}.name", None if shared else DEFAULT_NAMES.get(part))
        if name is None or (part != "time" and name == before):
            continue
        own = _keys_of(part, str(name)) if part == "net" or shared else set()
        kept = {key: value for key, value in kept.items() if not key.startswith(f"{part}.") or key in own}
    is_dit = overrides.get("net.name", values.get("net.name")) == "dit"
    if is_dit and "net.size" in overrides:  # which would have no effect beside these
        kept = {key: value for key, value in kept.items() if key not in ("net.width", "net.blocks", "net.head_width")}
    if overrides.get("init_from", values.get("init_from")) != values.get("init_from"):
        kept = {key: value for key, value in kept.items() if not key.startswith("pretrain.")}
    return kept | dict(overrides)


def _check_objective_name(name: str) -> None:
    """Reject the name of a published method or a recipe, with the way to train it."""
    if name in OBJECTIVES or ":" in name:
        return
    advice = find_method_advice(name) or (is_recipe(name) and f"it is a recipe: run `scm train {name}`")
    require(not advice, f"unknown objective.name '{name}'; {advice}")


def _keys_of(part: str, name: str) -> set[str]:
    """Nothing for a name that is unknown, which is reported when the settings are parsed."""
    if part == "net" and name in NETS:
        return {f"net.{field.name}" for field in fields(NETS[name])}
    if part == "objective" and (name in OBJECTIVES or ":" in name):
        return {f"objective.{field.name}" for field in fields(objective_class(name).Settings)}
    return set()


def from_arguments(arguments: Iterable[str]) -> dict[str, Any]:
    """`key=value` words. A path stays text, even if it looks like a number."""
    overrides: dict[str, Any] = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        require(equals and key, f"cannot read '{argument}': write key=value")
        require(key not in overrides, f"the key {key} is given twice")
        overrides[key] = text if facts(key).path and text != "null" else notation.typed(key, text)
    return overrides
