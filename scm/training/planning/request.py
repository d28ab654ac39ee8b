"""What was asked for: a recipe or a stored run with its overrides, and which of those keys are the user's own."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scm.config import recipes
from scm.config.schema import Config, facts, flatten
from scm.data import sources
from scm.errors import require
from scm.models import loading
from scm.models.base_location import resolve_recorded_path
from scm.runtime.settings import plain
from scm.training.folder import RunFolder
from scm.training.planning import origins

PROTOCOL_KEYS = "eval.features", "eval.weights", "eval.n", "eval.data", "eval.reference_count"


@dataclass(frozen=True)
class Request:
    name: str
    values: dict[str, Any]  # dotted keys
    given: dict[str, Any]  # as overrides
    written: dict[str, Any] = field(default_factory=dict)  # in the user's own recipe files
    beneath: dict[str, Any] = field(default_factory=dict)  # in the built-in recipes that those stand on
    stored: bool = False  # whether the values are those of the run in `out`

    @property
    def own(self) -> dict[str, Any]:
        """The user's keys."""
        return self.written | self.given

    @property
    def insisted(self) -> dict[str, Any]:
        """The user's own keys that a model given as `init_from` may not overrule."""
        return self.given if "init_from" in self.given else self.own


def is_run(source: str) -> bool:
    return not recipes.is_recipe(source) and RunFolder(source).is_run()


def of(source: str, overrides: Mapping[str, Any], parent: Config | None = None) -> Request:
    """`parent` has the settings of the run that this one is trained for."""
    request = _of_run(RunFolder(source), overrides) if is_run(source) else _of_recipe(source, overrides, parent)
    for key, value in request.own.items():
        if key in ("data.source", "eval.data"):
            sources.check_name(value, key)
        elif key in ("init_from", "teacher") and recipes.is_recipe(str(value)):
            both = any(Path(value, name).exists() for name in ("config.json", "run.json"))
            require(not both, f"{key}={value} is both a recipe and a folder here: write ./{value} for the folder")
    return request


def _of_recipe(recipe: str, overrides: Mapping[str, Any], parent: Config | None) -> Request:
    name = Path(recipe).stem
    values = recipes.read(recipe)
    written: dict[str, Any] = {}
    beneath: dict[str, Any] = {}
    for path, layer in recipes.layers(recipe):
        if path.parent != recipes.BUILT_IN.resolve() and not layer.keys() >= recipes.WHOLE:
            written |= layer
        else:
            beneath = recipes.overlay(beneath, layer)
    if parent:
        inherited = _inherited(parent, values)
        if "eval.features" in beneath.keys() - written.keys():  # so that one override avoids a paper recipe's download
            settings = flatten(plain(parent))
            inherited |= {key: settings[key] for key in PROTOCOL_KEYS if key not in written}
        values = {key: value for key, value in values.items() if not key.startswith(("net.", "data."))} | inherited
        written = {key: value for key, value in written.items() if key not in inherited}
    values = recipes.overlay({"out": f"runs/{name}"} | values, overrides)
    written = {key: value for key, value in written.items() if key in values and key not in overrides}
    if not parent and "eval.features" in beneath:
        values |= _get_stored_protocol(RunFolder(str(values["out"])), written | dict(overrides))
    return Request(name, values, dict(overrides), written, beneath)


def _get_stored_protocol(run: RunFolder, user_values: Mapping[str, Any]) -> dict[str, Any]:
    """A run that began with other features than its built-in recipe's keeps them, unless the user names a network."""
    stored = run.settings() if run.is_run() else {}
    if stored.get("eval.features", "inception") == "inception" or user_values.keys() & {
        "eval.features",
        "eval.weights",
    }:
        return {}
    return {
        key: stored[key]
        for key in ("eval.features", "eval.weights", "eval.steps")
        if key in stored.keys() - user_values.keys()
    }


def _inherited(parent: Config, own: Mapping[str, Any]) -> dict[str, Any]:
    """What a first stage takes from the run that it is trained for. `own` are its recipe's keys."""
    same_net = own.get("net.name", "unet") == parent.net.name
    inherited: dict[str, Any] = {"out": str(origins.home(parent))}
    for key, value in flatten(plain(parent)).items():
        rule = "never" if key.startswith("pretrain.") else facts(key).inherited
        if rule in ("unless set", "off unless set") and same_net and key in own:
            inherited[key] = own[key]
        elif rule == "off unless set":
            inherited[key] = 0.0
        elif rule in ("always", "unless set") or (rule == "if off" and value == 0):
            inherited[key] = value
    return inherited


def reaches_stored_stage(key: str) -> bool:
    """Whether an override of a stored run also holds for its unfinished first stage."""
    return key in ("data.source", "eval.features", "eval.weights") or (
        "." not in key and facts(key).inherited == "always"
    )


def _of_run(folder: RunFolder, overrides: Mapping[str, Any]) -> Request:
    """Its shares and `auto` values are as they were given, so that they follow a new length."""
    elsewhere = "out" in overrides and Path(str(overrides["out"])).expanduser().resolve() != folder.path.resolve()
    require(not elsewhere, f"a run resumes in its own folder; to start another like it, train {folder.settings_file}")
    values = folder.settings()
    record = folder.record()
    resolved = record.get("settings", values)  # a value that was edited since is meant as it stands
    values |= {key: value for key, value in record.get("relative", {}).items() if values.get(key) == resolved.get(key)}
    begun_in = record.get("cwd", os.getcwd())
    for key, value in values.items():
        may_be_recipe = key.rpartition(".")[2] in ("init_from", "teacher")
        named = (
            not facts(key).path or not value or value in sources.NAMES or (may_be_recipe and recipes.is_recipe(value))
        )
        if named:
            continue
        if begun_in != os.getcwd() and loading.is_local(Path(begun_in, value)):
            values[key] = str(Path(begun_in, value))
        elif (path := resolve_recorded_path(folder.path, value)).exists() and path != Path(
            value
        ).expanduser().resolve():
            values[key] = str(path)
    if "cwd" not in record and Path(record["data"]).is_absolute() and Path(record["data"]).exists():
        same = Path(values["data.source"]).expanduser().resolve() == Path(record["data"])
        values["data.source"] = values["data.source"] if same else record["data"]
    values = recipes.overlay(values | {"out": str(folder.path)}, overrides)
    return Request(record["recipe"], values, dict(overrides), stored=True)
