"""The model card, which is free of the user's paths. A run writes it, and `scm eval` and `scm tune` add to it."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from scm.config import recipes
from scm.config.schema import facts, flatten, is_free
from scm.data.form import Form
from scm.evaluation.words import protocol_line, summary
from scm.models.standing import Score
from scm.reporting import escaping, pictures
from scm.reporting.model_card import (
    CARD_NAME,
    IMAGE_MARK,
    choose_image_path,
    edit_card,
    find_generated_image,
    read_card,
    replace_image,
    replace_scores,
    replace_training_length,
)
from scm.reporting.pages import render
from scm.runtime.console import counted
from scm.runtime.files import write_text
from scm.runtime.notation import to_yaml
from scm.runtime.settings import plain
from scm.training.planning.plan import Plan


def write(folder: Path, plan: Plan, step: int, scores: list[Score], samples: Tensor | None) -> None:
    """Create the card, or update the generated parts of an existing one."""
    previous_image = find_generated_image(folder)
    image_path = None
    if samples is not None and (image_path := choose_image_path(folder)):
        pictures.save(pictures.overview(samples, plan.info.form), image_path, IMAGE_MARK)
    elif previous_image:  # it shows the previous weights
        previous_image.unlink()
    settings = flatten(plain(plan.config))
    shown = {key: _public(key, value, plan.record["public"]) for key, value in settings.items() if not is_free(key)}
    text = render(
        "card.md",
        name=escaping.markdown(plan.name),
        info=plan.info,
        config=plan.config,
        step=step,
        parameters=plan.cost.parameters,
        data=plan.data.images or plan.data,
        held=len(plan.data.held),
        classes=[escaping.markdown(name) for name in plan.info.form.classes],
        label=_example_label(plan.info.form),
        scores=_lines(scores),
        picture=image_path and image_path.name,
        recipe=to_yaml(shown).replace("`", "'"),
    )
    if (folder / CARD_NAME).exists():
        _update_card(folder, text, _lines(scores), image_source=text, is_new_image=not previous_image)
    else:
        write_text(folder / CARD_NAME, text)


def _public(key: str, value: object, hub_ids: list[str]) -> object:
    """Built-in recipes and Hub ids mean something to others. Anything else that names a file does not."""
    if isinstance(value, list | tuple):
        return [_public(key, item, hub_ids) for item in value]
    if isinstance(value, dict):
        return {name: _public(key, item, hub_ids) for name, item in value.items()}
    if not isinstance(value, str):
        return value
    if facts(key).path:
        named = recipes.is_recipe(value) or value in hub_ids
        return value if named and not value.lower().endswith((".yaml", ".yml")) else "(local)"
    return "(local)" if re.search(r"[/\\]", value) else value


def _example_label(form: Form) -> int:
    """A class that has samples, as `label=` names it."""
    index = next((index for index, share in enumerate(form.shares) if share), 0)
    return int(form.classes[index]) if form.classes and form.classes[index].isdecimal() else index


def add_scores(folder: Path, scores: list[Score]) -> None:
    """Each takes the place of one with its steps and its protocol."""
    measured = [(f"- {counted(score['steps'], 'step')}:", f"({protocol_line(score)})") for score in scores]

    def is_stale(line: str) -> bool:
        return any(line.startswith(prefix) and line.endswith(suffix) for prefix, suffix in measured)

    edit_card(folder, lambda text: replace_scores(text, _lines(scores), is_stale))


def add_times(folder: Path, times: Sequence[float], score: Score) -> None:
    """Scores at the times that the model had before are dropped."""
    prefix = f"- {counted(len(times), 'step')}:"
    lines = [f"{prefix} tuned to the times {', '.join(f'{t:.3f}' for t in times)}", *_lines([score])]
    edit_card(folder, lambda text: replace_scores(text, lines, lambda line: line.startswith(prefix)))


def copy(source: Path, folder: Path, why: str, scores: list[Score]) -> None:
    """For other weights from the same run, which the source's scores and picture do not show."""
    source_text = read_card(source) if (source / CARD_NAME).exists() else ""
    if source_text and not (folder / CARD_NAME).exists():
        shutil.copyfile(source / CARD_NAME, folder / CARD_NAME)
    _update_card(folder, source_text, [f"- {why}", *_lines(scores)], image_source="")


def _update_card(
    directory: Path, source_text: str, score_lines: list[str], image_source: str, is_new_image: bool = False
) -> None:
    """Update an existing card for new weights. `image_source` is text with the image line, if there is to be one."""

    def edit_text(text: str) -> str:
        text = replace_image(replace_training_length(text, source_text), image_source, is_new_image)
        return replace_scores(text, score_lines)

    edit_card(directory, edit_text)


def _lines(scores: list[Score]) -> list[str]:
    return [f"- {summary(score)} ({protocol_line(score)})" for score in scores]
