"""Distributions over t, by name: `get("shift", shift=3)` or `from_spec("shift:shift=3")`."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from scm.errors import require, unknown
from scm.runtime.notation import typed
from scm.runtime.settings import instantiate, parse, plain, setting
from scm.timesteps.distribution import Distribution, Mixture, Own, Truncated
from scm.timesteps.families import FAMILIES
from scm.trigflow import LATEST

__all__ = ["Distribution", "build", "completed", "from_spec", "get", "read_spec"]


@dataclass(frozen=True)
class Truncation:
    min_u: float = setting(0.0, "keep flow times from here", least=0, most=1)
    max_u: float = setting(1.0, "up to here", least=0, most=1)
    min_t: float = setting(0.0, "keep TrigFlow times from here", least=0, most=LATEST)
    max_t: float = setting(math.pi / 2, "up to here", least=0, most=LATEST)


@dataclass(frozen=True)
class Parts:
    parts: tuple[str, ...] = setting((), "a spec each, such as `shift:shift=3`")
    weights: tuple[float, ...] = setting((), "one a part; equal if left out", above=0)


def get(name: str, **parameters: Any) -> Distribution:
    return build({"name": name, **parameters})


def from_spec(spec: str, **context: Any) -> Distribution:
    return build(read_spec(spec), **context)


def build(values: Mapping[str, Any], prefix: str = "", **context: Any) -> Distribution:
    """`context` holds what the data decides, `sigma_data` and `tokens`, for the families that take them."""
    parameters = dict(values)
    name = str(parameters.pop("name"))
    cut = {key: parameters.pop(key) for key in vars(Truncation()) if key in parameters}
    whole: Distribution
    if ":" in name:
        whole = Own(instantiate(name, parameters))
    elif name == "mixture":
        mix = parse(Parts, parameters, prefix)
        weights = mix.weights or [1.0] * len(mix.parts)
        require(mix.parts and len(weights) == len(mix.parts), "a mixture needs parts, and as many weights")
        whole = Mixture([from_spec(part, **context) for part in mix.parts], weights)
    elif name in FAMILIES:
        own = [field.name for field in fields(FAMILIES[name])]  # type: ignore[arg-type]
        known = {key: value for key, value in context.items() if key in own}
        whole = parse(FAMILIES[name], known | parameters, prefix)
    else:
        raise unknown("distribution", name, [*FAMILIES, "mixture"])
    whole.icdf(0.5)  # whatever it still lacks shows now, and not in training
    if not cut:
        return whole
    limits = parse(Truncation, cut, prefix)
    low = max(limits.min_t, math.atan2(limits.min_u, 1 - limits.min_u))
    high = min(limits.max_t, math.atan2(limits.max_u, 1 - limits.max_u))
    truncated = Truncated(whole, low, high)
    given = ", ".join(f"{prefix}{key}={value}" for key, value in cut.items())
    require(truncated.mass > 1e-9, f"the truncation {given} leaves nothing of {name}")
    return truncated


def completed(values: Mapping[str, Any], **context: Any) -> dict[str, Any]:
    """`values` with every default written out."""
    built = build(values, "time.", **context)
    whole = built.whole if isinstance(built, Truncated) else built
    return {**values, **(plain(whole) if values["name"] in FAMILIES else {})}


def read_spec(spec: str) -> dict[str, Any]:
    """`name`, `name:key=value,...`, or a mixture `0.8*spec + 0.2*spec`."""
    weighted = re.split(r"(?:^|\+)\s*([\d.]+)\s*\*", spec)
    if len(weighted) > 1:
        require(not weighted[0].strip(), f"each part of the mixture '{spec}' needs a weight, as in 0.8*uniform")
        weights = [typed("weight", weight) for weight in weighted[1::2]]
        return {"name": "mixture", "parts": [part.strip() for part in weighted[2::2]], "weights": weights}
    head, equals, tail = spec.partition("=")
    name, _, first = head.rpartition(":") if equals else (head, "", "")
    require(name.strip(), f"cannot read '{spec}': write name:key=value,...")
    values: dict[str, Any] = {"name": name.strip()}
    if not equals and (family := name.partition(":"))[0] in FAMILIES:
        require(not family[2], f"cannot read '{spec}': write {family[0]}:key=value,...")
    for item in re.split(r",(?![^\[]*\])", first + equals + tail) if equals else []:
        key, equals, text = (part.strip() for part in item.partition("="))
        require(equals and key not in values, f"'{item}' in '{spec}' must be key=value, each key once")
        values[key] = typed(key, text)
    return values
