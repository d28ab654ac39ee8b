"""Names of published methods, and the settings that train them, for error messages."""

import re

from scm.objectives import OBJECTIVES

_CONTINUOUS = "set objective.name=sct, or objective.name=scd to distil a teacher"
_SCORE_DISTILLATION = "the nearest method is objective.name=vsd"
_LATENT_DISTILLATION = "to distil a diffusers pipeline, run `scm train distill init_from=PIPELINE`"
METHOD_ADVICE = {
    "meanflow": "MeanFlow is a recipe: run `scm train meanflow`",
    "scm": _CONTINUOUS,
    "consistency": _CONTINUOUS,
    "trigflow": "set objective.name=diffusion",
    "edm": "the nearest method is objective.name=diffusion",
    "ddpm": "the nearest method is objective.name=diffusion",
    "flowmatching": "set objective.name=flow",
    "rectifiedflow": "set objective.name=flow, or objective.name=reflow to straighten a teacher's paths",
    "ecm": "set objective.name=ect",
    "rcm": "rCM is objective.name=vsd with the settings in docs/distilling.md",
    "dmd": _SCORE_DISTILLATION,
    "dmd2": _SCORE_DISTILLATION,
    "lcm": _LATENT_DISTILLATION,
    "lcmlora": _LATENT_DISTILLATION,
    "ctm": "the nearest method is a flow map: run `scm train meanflow`",
    "flowmap": "run `scm train meanflow`",
    "shortcut": "in a checkout, set objective.name=examples.shortcut:Shortcut",
} | {name: f"set objective.name={name} in a recipe such as demo" for name in OBJECTIVES}


def find_method_advice(name: str) -> str | None:
    """Case and punctuation in `name` are ignored."""
    return METHOD_ADVICE.get(re.sub(r"[^a-z0-9]", "", name.lower()))
