"""In-place edits of an existing model card. Only text that scm generated changes, so the user's text stays."""

import re
from collections.abc import Callable
from pathlib import Path

from PIL import Image

from scm.runtime.files import MARK, replacing

CARD_NAME = "README.md"
IMAGE_MARK = f"{MARK}, for the model card"
IMAGE_NAMES = "samples.png", "samples-scm.png"
NOT_SCORED = "Not scored."
SCORES_SECTION = re.compile(r"^## Scores\n(?:(?!#{1,2} ).*\n)*", re.MULTILINE)
GENERATED_SCORE = re.compile(
    r"- \d+ steps?: .* \(features [^()]*\)"
    r"|- \d+ steps?: tuned to the times [\d., ]+"
    r"|- The weights are (?:those of step [\d,]+|the run's last)(?:, averaged to a width of [\d.]+)?"
)
IMAGE_LINE = re.compile(r"^!\[Samples in \d+ steps\]\(samples(?:-scm)?\.png\)\n\n?", re.MULTILINE)
TRAINING_LENGTH = re.compile(r"trained with `[^`\n]+` for [\d,]+ steps of \d+ samples")
RECIPE_BLOCK = re.compile(r"^## Recipe\n(?:(?!#{1,2} ).*\n)*?```yaml\n((?:.*\n)*?)```", re.MULTILINE)
INTEGER_SETTING = re.compile(r"^([\w.]+): \d+(?=\s)", re.MULTILINE)


def is_generated_image(path: Path) -> bool:
    try:
        with Image.open(path) as image:
            return image.info.get("Software") == IMAGE_MARK
    except OSError:
        return False


def find_generated_image(directory: Path) -> Path | None:
    return next(filter(is_generated_image, (directory / name for name in IMAGE_NAMES)), None)


def choose_image_path(directory: Path) -> Path | None:
    """Return a path for the sample grid that holds no file of the user's."""
    unused_paths = (directory / name for name in IMAGE_NAMES if not (directory / name).exists())
    return find_generated_image(directory) or next(unused_paths, None)


def read_card(directory: Path) -> str:
    """Return the text with LF line endings. Bytes that are not UTF-8 survive a round trip through `edit_card`."""
    return (directory / CARD_NAME).read_text(encoding="utf-8", errors="surrogateescape")


def edit_card(directory: Path, edit: Callable[[str], str]) -> None:
    """Apply `edit` to the card, if there is one, and keep its line endings."""
    path = directory / CARD_NAME
    if not path.is_file():
        return
    text = read_card(directory)
    if (edited := edit(text)) != text:
        newline = "\r\n" if b"\r\n" in path.read_bytes() else "\n"
        with replacing(path) as temporary_path:
            temporary_path.write_text(edited, encoding="utf-8", errors="surrogateescape", newline=newline)


def replace_scores(text: str, score_lines: list[str], is_stale: Callable[[str], bool] = lambda _: True) -> str:
    """Under "Scores", drop the generated lines for which `is_stale` holds, and add `score_lines` after the others."""
    section = SCORES_SECTION.search(text)
    if not section:
        return text
    lines = section[0].split("\n")
    generated = [index for index, line in enumerate(lines) if line == NOT_SCORED or GENERATED_SCORE.fullmatch(line)]
    stale = {index for index in generated if lines[index] == NOT_SCORED or is_stale(lines[index])}
    if not score_lines and len(stale) == len(generated):
        score_lines = [NOT_SCORED]
    position = generated[-1] + 1 if generated else 1
    kept = [line for index, line in enumerate(lines[:position]) if index not in stale]
    inserted = score_lines if generated else ["", *score_lines]
    return text[: section.start()] + "\n".join([*kept, *inserted, *lines[position:]]) + text[section.end() :]


def replace_image(text: str, source_text: str, is_new_image: bool) -> str:
    """Take the image line from `source_text`. A line that the user deleted comes back only with a new image file."""
    line = "".join(IMAGE_LINE.findall(source_text))
    if is_new_image and not IMAGE_LINE.search(text):
        return text.replace("\n## Use\n", f"\n{line}## Use\n", 1)
    return IMAGE_LINE.sub(line, text)


def replace_training_length(text: str, source_text: str) -> str:
    """Take from `source_text` the step count, and the recipe's integers, of which some scale with the step count."""
    if length := TRAINING_LENGTH.search(source_text):
        text = TRAINING_LENGTH.sub(lambda _: length[0], text, count=1)
    recipe, source_recipe = RECIPE_BLOCK.search(text), RECIPE_BLOCK.search(source_text)
    if not recipe or not source_recipe:
        return text
    settings = {match[1]: match[0] for match in INTEGER_SETTING.finditer(source_recipe[1])}
    updated = INTEGER_SETTING.sub(lambda match: settings.get(match[1], match[0]), recipe[1])
    return text[: recipe.start(1)] + updated + text[recipe.end(1) :]
