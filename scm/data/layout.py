"""What the names of a data set's files say: which of them are for training, and their classes."""

import json
import re
from collections import Counter, defaultdict
from pathlib import Path
from posixpath import basename, dirname, join, splitext

import numpy as np

from scm.data import entries
from scm.data.arrays import numbered
from scm.errors import explained, require

TRAINING = {"train", "training"}
HELD_OUT = {"test", "testing", "val", "valid", "validation", "eval", "dev", "holdout"}
MOST_SPLITS = 6  # among more folders than these, "train" and "test tube" are classes
EDM_LABELS = "dataset.json"  # of NVIDIA's EDM and StyleGAN tools, whose folders are shards
ONETRAINER_SUFFIXES = "-masklabel", "-condlabel"  # of a loss mask's stem, and of a conditioning image's
MASK_SUFFIXES = "-mask", "_mask", ".mask"
Labels = tuple[list[int], list[str]]


def _names_split(name: str, split: set[str]) -> bool:
    words = (word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name))
    return any(word.removesuffix("set").removesuffix("data") in split for word in words)


def training_images(names: list[str], source: Path, passed: Counter[str]) -> list[str]:
    """Wherever a folder holds `train` beside `val` or `test`, only `train` is taken."""
    children: dict[str, set[str]] = defaultdict(set)
    for folder in {dirname(name) for name in names}:
        while folder:
            folder, child = dirname(folder), basename(folder)
            children[folder].add(child)
    chosen: dict[str, str] = {}  # the folder of splits, and its training one

    def taken(folder: str) -> bool:
        parts = folder.split("/") if folder else []
        return all(chosen.get("/".join(parts[:i]), part) == part for i, part in enumerate(parts))

    for parent, folders in sorted(children.items()):
        held = {name for name in folders if _names_split(name, HELD_OUT)}
        training = {name for name in folders if _names_split(name, TRAINING)} - held
        if not held or len(folders) > MOST_SPLITS or not (training or (held == folders and len(held) > 1)):
            continue
        if taken(parent):
            plain = len(training) == 1 and min(training).lower() in TRAINING and HELD_OUT & set(map(str.lower, held))
            example = source / parent / min(training or folders)
            advice = (
                f"give one, as data.source={example}" if source.is_dir() else "unpack it, and give one as data.source"
            )
            require(plain, f"the folders {', '.join(sorted(folders))} in {source / parent} look like splits: {advice}")
            chosen[parent] = min(training)
    if not chosen:
        return names
    kept_folders = {folder for folder in {dirname(name) for name in names} if taken(folder) and folder not in chosen}
    kept = [name for name in names if dirname(name) in kept_folders]
    others = sorted({f"{name}/" for parent, own in chosen.items() for name in children[parent] - {own}})
    passed[f"images outside {min(chosen.values())}/, as in {', '.join(others)}"] = len(names) - len(kept)
    return kept


def exclude_masks(image_names: list[str], skipped: Counter[str]) -> list[str]:
    """Exclude OneTrainer's auxiliary images, and NAME_mask beside NAME. A source with only masks is kept whole."""
    stems = [name.rpartition(".")[0].lower() for name in image_names]
    stem_set = set(stems)

    def is_mask(stem: str) -> bool:
        return stem.endswith(ONETRAINER_SUFFIXES) or (
            stem.endswith(MASK_SUFFIXES) and stem[: -len("_mask")] in stem_set
        )

    masks = {name for name, stem in zip(image_names, stems) if is_mask(stem)}
    if len(masks) in (0, len(image_names)):
        return image_names
    skipped["masks and conditioning images (NAME-masklabel, NAME-condlabel, NAME_mask)"] += len(masks)
    return [name for name in image_names if name not in masks]


def training_shards(names: list[str], source: Path, passed: Counter[str]) -> list[str]:
    """The same for archives and Parquet files, whose split is anywhere in their path."""
    held = [name for name in names if _names_split(name, HELD_OUT)]
    training = [name for name in names if _names_split(name, TRAINING) and name not in held]
    splits = {split for name in held for split in HELD_OUT if _names_split(name, {split})}
    advice = "and none for training: give a file, or a folder of one split"
    require(training or len(splits) < 2, f"{source} holds the splits {', '.join(sorted(splits))}, {advice}")
    kept = training or [name for name in names if name not in held] or names
    if len(kept) < len(names):
        passed[f"files of other splits, such as {min(set(names) - set(kept))}"] = len(names) - len(kept)
    return kept


def label_files(names: list[str]) -> list[str]:
    return [name for name in names if name.endswith(".cls") or basename(name) == EDM_LABELS]


def labels(images: dict[Path, list[str]], notes: dict[Path, list[str]], skipped: Counter[str]) -> Labels:
    """The classes of each container's images, from its `label_files` if it has any, and else from their folders."""
    if not any(notes.values()):
        return _folder_labels([name for names in images.values() for name in names])
    found = []
    for source, names in images.items():
        listed, beside = _noted(source, notes[source])
        keys = [join(dirname(name), basename(name).partition(".")[0]) for name in names]
        unused_labels = (listed.keys() - names) | (beside.keys() - keys - {splitext(name)[0] for name in names})
        if unused_labels:
            skipped["labels that match no training image"] += len(unused_labels)
        for name, key in zip(names, keys):
            label = listed.get(name, beside.get(key))
            label = beside.get(splitext(name)[0], label)
            require(label is not None, f"{name} in {source} has no label in a {EDM_LABELS} or a .cls file")
            found.append(label)
    with explained("each label must be one class"):
        return numbered(np.array(found), len(found))


def _noted(source: Path, names: list[str]) -> tuple[dict[str, object], dict[str, object]]:
    """Labels by an image's name, and by its name without the suffix."""
    listed: dict[str, object] = {}
    beside: dict[str, object] = {}
    for name, content in entries.read(source, set(names)):
        with explained(f"cannot read the labels in {name} of {source}", LookupError, TypeError):
            if name.endswith(".cls"):
                text = content.decode("utf-8-sig").strip()
                beside[name.removesuffix(".cls")] = int(text) if text.lstrip("-").isdecimal() else text or None
            else:
                pairs = json.loads(content)["labels"] or []
                listed |= {entries.clean(join(dirname(name), file)): label for file, label in pairs}
    return listed, beside


def _folder_labels(names: list[str]) -> Labels:
    """A class is a folder at the first level where the images part ways."""
    folders = {dirname(name) for name in names}
    depth = 0
    while True:
        level = {(folder.split("/") + [""] * depth)[depth] for folder in folders}
        if "" in level or len(level) > 1:
            break
        depth += 1
    loose = next((name for name in names if name.count("/") <= depth), None)
    require(loose is None, f"data.labels=true needs a subfolder for each class, or .cls files, but {loose} has neither")
    classes = sorted(level, key=lambda name: (int(name) if name.isdecimal() else -1, name))
    index = {name: number for number, name in enumerate(classes)}
    return [index[name.split("/")[depth]] for name in names], classes
