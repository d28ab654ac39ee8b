"""The name of a method or a recipe, given in the wrong position, gets advice that works."""

import re
from pathlib import Path

import pytest

from scm.config import recipes
from scm.config.methods import METHOD_ADVICE
from scm.objectives import objective_class


@pytest.mark.parametrize(
    "arguments, expected",
    [
        ("demo objective.name=meanflow", "`scm train meanflow`"),
        ("demo objective.name=Mean-Flow", "`scm train meanflow`"),
        ("demo pretrain.objective.name=meanflow", "`scm train meanflow`"),
        ("demo objective.name=distill", "`scm train distill`"),
        ("demo objective.name=sCM", "objective.name=sct"),
        ("demo objective.name=rcm", "objective.name=vsd"),
        ("demo objective.name=difusion", "did you mean 'diffusion'"),
        ("demo objective.name=pcd", "choose from"),
        ("reflow", "objective.name=reflow"),
        ("lcm", "scm train distill"),
    ],
)
def test_advice(arguments, expected, refused):
    assert expected in refused("train", *arguments.split())


def test_a_recipe_file_gets_the_same_advice(refused):
    Path("mine.yaml").write_text("base: toy\nobjective: {name: meanflow}\n")
    assert "`scm train meanflow`" in refused("train", "mine.yaml")


def test_all_advice_names_existing_objectives_and_recipes():
    text = " ".join(METHOD_ADVICE.values())
    assert all(map(objective_class, re.findall(r"objective\.name=([\w.:]+)", text)))
    assert all(map(recipes.is_recipe, re.findall(r"scm train (\w+)", text)))
