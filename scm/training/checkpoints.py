"""Checkpoints: one safetensors file each, with a checksum, or a folder of shards. The newest two are kept."""

import json
import re
import shutil
import zlib
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from scm.errors import UserError, require
from scm.runtime import processes
from scm.runtime.console import say
from scm.runtime.files import replacing
from scm.training import shards
from scm.training.shards import Shards

FORMAT_VERSION = 2  # it leaves out what version 1 held and a resume does not need
FILE_NAME = re.compile(r"step-[0-9]{9}\.(safetensors|shards)")


class Checkpoint(NamedTuple):
    step: int
    seconds: float  # of training so far
    tensors: dict[str, Tensor] | Shards
    frozen: dict[str, str]  # the hash of each weight that it leaves out


def newest_first(folder: Path) -> list[Path]:
    """Entries with any other name, such as backup copies, are never loaded or deleted."""
    return sorted((path for path in folder.glob("step-*") if FILE_NAME.fullmatch(path.name)), reverse=True)


def step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


def _checksum(tensors: dict[str, Tensor], notes: str) -> str:
    total = zlib.crc32(notes.encode())
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, zlib.crc32(name.encode(), total))
    return str(total)


def save(folder: Path, step: int, seconds: float, state: dict[str, Tensor], frozen: dict[str, str]) -> None:
    """Every process calls it. The first writes all that is not sharded."""
    text = json.dumps({"format_version": FORMAT_VERSION, "step": step, "seconds": seconds, "frozen": frozen})
    sharded = any(map(processes.is_sharded, state.values()))
    path = folder / f"step-{step:09d}.{'shards' if sharded else 'safetensors'}"
    first = not processes.rank()
    earlier = [old for old in newest_first(folder) if step_of(old) <= step] if first else []
    while earlier and step_of(earlier[0]) == step:  # it is damaged, or the run would have resumed from it
        _remove(earlier.pop(0))
    if sharded:
        shards.write(path, state, text)
    elif first:
        tensors = {name: x.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, x in state.items()}
        with replacing(path) as partial:
            safetensors.torch.save_file(tensors, partial, {"notes": text, "checksum": _checksum(tensors, text)})
    for old in earlier[1:]:
        _remove(old)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path.rename(path.with_name(f".partial-old-{path.name}")))
    else:
        path.unlink()


def _read(path: Path) -> tuple[dict[str, Tensor] | Shards, str, bool]:
    """Its tensors and its notes, and whether they are as they were written."""
    if path.is_dir():
        found = Shards(path)
        return found, found.notes, found.sound
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    return tensors, metadata["notes"], metadata["checksum"] == _checksum(tensors, metadata["notes"])


def fill(views: dict[str, Tensor], tensors: dict[str, Tensor] | Shards) -> None:
    """Either side may be sharded."""
    if isinstance(tensors, Shards):
        return tensors.fill(views)
    for name, view in views.items():
        processes.put(tensors[name], view)


def load(folder: Path) -> Checkpoint | None:
    """The newest sound checkpoint."""
    found = newest_first(folder)
    for path in found:
        try:
            tensors, text, sound = _read(path)
            notes = json.loads(text)
            version = notes["format_version"]
        except (SafetensorError, ValueError, KeyError, TypeError, FileNotFoundError):
            version = 0
            sound = False
        require(version <= FORMAT_VERSION, f"{path} has format version {version}, from a newer scm: upgrade")
        if sound:
            return Checkpoint(notes["step"], notes["seconds"], tensors, notes.get("frozen", {}))
        say(f"The checkpoint {path} is damaged; trying the one before.")
    if found:
        raise UserError(f"every checkpoint in {folder} is damaged; start a new run with init_from={folder.parent}")
    return None
