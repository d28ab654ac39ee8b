"""A study's file: which variants of which recipe to train, and with which seeds."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from itertools import product
from pathlib import Path
from typing import Any, Literal

from scm.config import recipes
from scm.config.schema import flatten
from scm.errors import require
from scm.runtime.settings import Auto, parse, setting

BUILT_IN = recipes.BUILT_IN / "studies"
MOST_ARMS = 10_000
FIGURES = "distance", "densities", "g", "tangent-x", "tangent-t", "arithmetic"
FILES = "report.html", "results.csv", "results.md", "results.tex", "steps.json"
RESERVED = "teacher", *FILES, *(f"{name}.pdf" for name in FIGURES)


@dataclass(frozen=True)
class StudySettings:
    recipe: str = setting("demo", "what every variant starts from")
    out: str = setting("runs/STUDY", "the study's folder; the same command again resumes it")
    seeds: tuple[int, ...] = setting((0, 1, 2), "each variant is trained once with each", least=0)
    overrides: dict[str, Any] | None = setting(None, "settings for every variant")
    variants: dict[str, Any] | None = setting(None, "a name to its own settings; the first is the base")
    grid: dict[str, Any] | None = setting(None, "a key to a list of values; each combination is a variant")
    equal_time: bool = setting(False, "give each variant the steps that it takes in the base's time")
    plots: tuple[Literal["tangent", "arithmetic"], ...] = setting((), "further plots for the report")
    workers: Auto | int = setting("auto", "runs at once; `auto` is one a GPU", least=1)


@dataclass(frozen=True)
class Study:
    name: str
    settings: StudySettings
    variants: dict[str, dict[str, Any]]  # what each changes, in dotted keys
    common: dict[str, Any]

    @property
    def path(self) -> Path:
        return Path(self.settings.out).expanduser()

    def arm(self, variant: str, seed: int) -> Path:
        return self.path / folder_name(variant) / str(seed)


def folder_name(variant: str) -> str:
    """The name itself, with what a file system would take amiss written as in a URL."""
    return re.sub(r'[<>:"/\\|?*%\x00-\x1f]|^\.|[. ]$', lambda found: f"%{ord(found[0]):02X}", variant)


def read(name: str, given: Mapping[str, Any]) -> Study:
    """`given` holds keys of the study itself, and settings for every variant."""
    path = recipes.find(name, BUILT_IN, "study")
    own = {field.name for field in fields(StudySettings)}
    values = {"out": f"runs/{path.stem}"} | recipes.read_yaml(path)
    values["recipe"] = recipes.beside(path, values.get("recipe", "demo"))
    settings = parse(StudySettings, values | {key: value for key, value in given.items() if key in own})
    common = recipes.overlay(
        flatten(settings.overrides or {}), {k: v for k, v in given.items() if k not in own}, shared=True
    )
    seeds = settings.seeds
    require(seeds and len(set(seeds)) == len(seeds), "seeds must list one seed or more, each once")
    variants = _variants(settings)
    for key in ("out", "seed"):
        found = any(key in changes for changes in (common, *variants.values()))
        require(not found, f"a variant cannot set {key}: the study's own out and seeds decide it")
    folders = [folder_name(variant).casefold() for variant in variants]
    for variant, folder in zip(variants, folders):
        require(folder not in RESERVED, f"a variant cannot be named '{variant}', which the study's folder needs")
        require(folders.count(folder) == 1, f"'{variant}' and another variant differ in case alone")
        require(0 < len(folder.encode()) <= 200, f"a variant's name must have 1 to 200 bytes: '{variant[:40]}'")
    return Study(path.stem, settings, variants, common)


def _variants(settings: StudySettings) -> dict[str, dict[str, Any]]:
    """Each named variant, at each point of the grid."""
    require(settings.variants or settings.grid, "a study needs variants or a grid")
    grid = flatten(settings.grid or {})
    named = settings.variants or {"": None}
    count = len(named) * len(settings.seeds)
    for key, values in grid.items():
        require(isinstance(values, list) and values, f"grid.{key} must be a list of values")
        count *= len(values)
    require(count <= MOST_ARMS, f"this study has {count:,} runs, and the limit is {MOST_ARMS:,}")
    variants = {}
    for (name, changes), values in product(named.items(), product(*grid.values())):
        require(isinstance(changes, dict | None), f"the variant '{name}' must hold lines of `key: value`")
        point = dict(zip(grid, values))
        label = ",".join(filter(None, [str(name), *(f"{key}={value}" for key, value in point.items())]))
        require(label not in variants, f"the variant '{label}' is given twice")
        variants[label] = flatten(changes or {}) | point
    return variants
