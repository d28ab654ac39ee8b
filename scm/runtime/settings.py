"""Frozen dataclasses of settings. All that is known of a key stands beside it, and pydantic checks its values."""

import dataclasses
import math
import os
import pkgutil
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NewType

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from scm.errors import UserError, explained, unknown

Auto = Literal["auto"]
Share = NewType("Share", float)  # of the run, up to 1.0
Steps = Share | int

_BOUNDS = {"least": "ge", "above": "gt", "most": "le", "below": "lt"}
_BOUNDS_IN_WORDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
_hints: Callable[[Any], dict[str, Any]] = cache(typing.get_type_hints)
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: "null"}


@dataclasses.dataclass(frozen=True)
class Facts:
    """What is known of a key, beside its values."""

    free: bool = False  # a resume may change it, since that leaves the experiment as it is
    path: bool = False  # it names a file, so it stays text
    in_weights: bool = True  # for a key of the network: the run must share it with its `init_from`
    # Whether a first stage takes it over from the run that it is trained for. "Set" is by its own recipe.
    inherited: Literal["never", "always", "if off", "unless set", "off unless set"] = "never"


def setting(default: Any, doc: str, **more: Any) -> Any:
    """A field with its help text. Keywords are the bounds `least`, `above`, `most` and `below`, and `Facts`."""
    bounds = tuple((_BOUNDS[word], more.pop(word)) for word in _BOUNDS if word in more)
    return dataclasses.field(default=default, metadata={"doc": doc, "bounds": bounds, "facts": more})


def parse[T](cls: type[T], values: Mapping[str, Any], prefix: str = "", also: Sequence[str] = ()) -> T:
    """Build `cls`, naming any value of the wrong type or out of range, and any key that it lacks.

    The nearest key is suggested, from its own and from `also`.
    """
    fields = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    checked = dict(values)
    for name, given in values.items():
        if name not in fields:
            raise unknown("key", f"{prefix}{name}", [*(prefix + other for other in fields), *also])
        if dataclasses.is_dataclass(given):  # a section, which has been parsed
            continue
        kind = _hints(cls)[name]
        try:
            checked[name] = _validator(kind, fields[name].metadata.get("bounds", ())).validate_python(
                given, strict=True
            )
        except ValidationError as error:
            raise UserError(f"{prefix}{name} must be {_passed_bound(error) or describe(kind)}, not {given!r}") from None
    return cls(**checked)


@cache
def _validator(kind: Any, bounds: tuple[tuple[str, float], ...]) -> TypeAdapter[Any]:
    return TypeAdapter(_as_people_write(kind, dict(bounds)))


def _as_people_write(kind: Any, bounds: dict[str, Any]) -> Any:
    """`kind`, with the bounds on each number in it. 1e4 is a whole number, and one value is a list of one."""
    origin = typing.get_origin(kind)
    if origin in (typing.Union, UnionType):
        options = tuple(_as_people_write(option, bounds) for option in typing.get_args(kind))
        return typing.Union[options]  # noqa: UP007
    if origin is tuple:
        items = tuple(_as_people_write(item, bounds) for item in typing.get_args(kind))
        return Annotated[tuple[items], BeforeValidator(_listed)]  # type: ignore[valid-type]
    if kind is int:
        return Annotated[int, Field(**bounds), BeforeValidator(_whole)]
    if kind is float:
        return Annotated[float, Field(allow_inf_nan=False, **bounds)]
    if kind is Share:
        return Annotated[float, Field(**bounds), BeforeValidator(_share)]
    return kind


def _listed(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _share(value: Any) -> float:
    if not (isinstance(value, float) and value <= 1):
        raise ValueError
    return value


def _passed_bound(error: ValidationError) -> str | None:
    limits = [item for problem in error.errors() for item in problem.get("ctx", {}).items()]
    return next((f"{_BOUNDS_IN_WORDS[sign]} {limit:g}" for sign, limit in limits if sign in _BOUNDS_IN_WORDS), None)


def _takes_shares(kind: Any) -> bool:
    return Share in typing.get_args(kind)


def describe(kind: Any) -> str:
    origin = typing.get_origin(kind)
    options = typing.get_args(kind)
    if _takes_shares(kind):
        return "whole steps, or a share up to 1.0" if kind == Steps else "auto, whole steps, or a share up to 1.0"
    if origin in (typing.Union, UnionType):
        return " or ".join(map(describe, options))
    if origin is Literal:
        return " or ".join(map(str, options))
    if origin is tuple:
        return f"a list{'' if options[-1] is ... else f' of {len(options)}'}, each {describe(options[0])}"
    return _KINDS.get(kind, "a mapping")


def plain(value: Any) -> Any:
    """Settings as the dictionaries and lists of a JSON or YAML file: the inverse of `parse`."""
    if dataclasses.is_dataclass(value):
        values = {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
        arguments = values.pop("arguments", {})  # those of a user's class stand beside its name
        return values | arguments
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def share_of(share: float, steps: int) -> int:
    return math.ceil(round(share * steps, 6))


def in_steps[T](settings: T, steps: int) -> T:
    """Replace each share of the run by its number of steps."""
    hints = _hints(type(settings))
    shares = {k: v for k, v in vars(settings).items() if _takes_shares(hints.get(k)) and isinstance(v, float)}
    counts = {key: share_of(share, steps) for key, share in shares.items()}
    return dataclasses.replace(settings, **counts)  # type: ignore[type-var]


def imported(name: str) -> Any:
    """The user's `package.module:Class`. As with `python -m`, the current folder is searched."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    with explained(f"cannot build {name}"):
        return pkgutil.resolve_name(name)


def instantiate(name: str, arguments: Mapping[str, Any]) -> Any:
    with explained(f"cannot build {name}", TypeError):
        return imported(name)(**arguments)
