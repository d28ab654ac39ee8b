"""Writing files so that a crash leaves the old one or the new one, and where caches live."""

import hashlib
import mimetypes
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from scm.errors import require

MARK = "Written by scm"  # in the metadata of each file that a command writes, so that a later one may replace it
GRID_MARK = f"{MARK}, as an overview of samples"  # which is never read as data
OTHER_FILES = ".npy .npz .pt .pth .ckpt .pkl .safetensors .onnx .parquet .h5 .webp .avif .jxl .webm .mkv .gz .tgz"
MARK_WITHIN = 2**16  # bytes of a file's start or end


def names_a_file(path: Path) -> bool:
    """Whether a path that is no folder yet ends as files of some kind do."""
    return not path.is_dir() and (path.suffix.lower() in OTHER_FILES.split() or bool(mimetypes.guess_type(path)[0]))


def check_replaceable(path: Path, option: str = "--out") -> None:
    """A command replaces an earlier command's output, and no other file."""
    if not path.exists():
        return
    require(path.is_file(), f"{option} {path} is a folder")
    with path.open("rb") as file:
        ends = file.read(MARK_WITHIN)
        file.seek(max(0, path.stat().st_size - MARK_WITHIN))
        ends += file.read()
    require(
        MARK.encode() in ends, f"{path} exists, and is not marked as scm's output: move it, or choose another {option}"
    )


def check_unused(folder: Path) -> None:
    unused = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    require(unused, f"{folder} exists: choose another --out")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` once it is wholly on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        partial.touch()
        usual = partial.stat().st_mode
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        if partial.stat().st_mode != usual:  # safetensors makes its files readable by their owner alone
            partial.chmod(usual)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def cache_folder(name: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "scm")
    folder = Path(os.environ.get("SCM_CACHE", default), name).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def digest(*parts: object) -> str:
    """A short hash of values whose `repr` is stable."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def weights_digest(tensors: Mapping[str, Tensor]) -> str:
    content = hashlib.sha256()
    for name in sorted(tensors):
        content.update(name.encode())
        content.update(tensors[name].detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return content.hexdigest()[:16]
