"""Prints `settings.md` from the dataclasses: `make settings`."""

import json
import typing
from dataclasses import fields

from scm.config.schema import PLAIN_SECTIONS, Config
from scm.nets import NETS
from scm.objectives import OBJECTIVES
from scm.objectives.objective import ObjectiveSettings
from scm.runtime.settings import describe
from scm.studies.study import StudySettings
from scm.timesteps import Parts, Truncation
from scm.timesteps.families import FAMILIES

HEAD = """# Settings

`make settings` writes this page from the dataclasses. A recipe is a YAML file of these keys, nested or dotted;
`base: RECIPE` in it starts from another one. `key=value` on the command line wins over both. A recipe's own
values replace the defaults below, and `--dry-run` prints the result.

- A *share* is a decimal up to 1.0, such as `0.1`, of `steps`. Shares and `auto` values follow a run's new length.
- A new `objective.name`, or any `time.name`, starts from its own defaults. A new `net.name` keeps what it can.
- A key that can have no effect, such as `objective.c` with a clipped tangent, is refused.
- `pretrain.KEY` sets `KEY` of a recipe given as `init_from` or `teacher`. That recipe takes this run's data,
  architecture, seed, precision, fast paths and `micro_batch`, and an `eval.every` or `preview_every` of 0. It keeps its
  own steps and dropout.
- With a model as `init_from`, the run takes its architecture.
- `net.name=package.module:Class` and `time.name=package.module:Class` get their sibling keys as arguments, and
  [`objective.name=package.module:Class`](extending.md) as its settings.
"""


def table(title: str, cls: type, prefix: str = "", note: str = "", after: type | None = None) -> str:
    """The fields that `cls` does not share with `after`."""
    hints = typing.get_type_hints(cls)
    rows = []
    for field in fields(cls):
        if "doc" in field.metadata and not (after and field in fields(after)):
            kind = describe(hints[field.name])
            default = json.dumps(field.default).strip('"')
            cells = f"`{prefix}{field.name}`", f"`{default}`", kind, field.metadata["doc"]
            rows.append(f"| {' | '.join(cell.replace('|', '&#124;') for cell in cells)} |\n")
    head = "| key | default | values | meaning |\n|---|---|---|---|\n" if rows else ""
    return "\n".join(filter(None, [f"## {title}\n", note and f"{note}\n", head + "".join(rows)]))


def default_times(settings: ObjectiveSettings) -> str:
    usual, plain = (settings.fitted(takes_second_time).default_time for takes_second_time in (True, False))
    return f"Its default `time` is `{usual}`" + ("." if usual == plain else f", and `{plain}` without an anchor.")


def family(key: str, classes: dict[str, type], likes: dict[str, str]) -> list[str]:
    parts = []
    for name, cls in classes.items():
        notes = [default_times(cls())] if hasattr(cls, "default_time") else []
        notes += [f"It takes the keys of `{likes[name]}`, and these."] if name in likes else []
        parts.append(table(f"`{key}.name={name}`", cls, f"{key}.", " ".join(notes), classes.get(likes.get(name, ""))))
    return parts


def page() -> str:
    parts = [HEAD, table("The run", Config)]
    parts += [table(f"`{name}`", cls, f"{name}.") for name, cls in PLAIN_SECTIONS.items()]
    objectives = {name: cls.Settings for name, cls in OBJECTIVES.items()}
    parts += family("net", NETS, {}) + family("objective", objectives, {"scd": "sct", "vsd": "scd"})
    symbols = "Below, n is a unit normal, U is uniform on (0, 1), and u is the flow time: `tan t = u / (1 - u)`."
    parts.append(table("Any `time.name`", Truncation, "time.", symbols))
    parts += [table(f"`time.name={name}`", cls, "time.", str(cls.__doc__)) for name, cls in FAMILIES.items()]
    parts += [table("`time.name=mixture`", Parts, "time."), table("A study", StudySettings)]
    return "\n".join(parts)


if __name__ == "__main__":
    print(page(), end="")
