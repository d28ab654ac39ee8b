"""The files of a folder, a zip or a tar archive, read where they are: nothing is ever extracted."""

import os
import tarfile
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path

from scm.errors import UserError, explained, require

LARGEST_FILE = 2**30
MOST_EXPANSION = 200  # of an archive that unpacks to more than LARGEST_FILE, over its own size
OWN_FOLDERS = ("run.json", "config.yaml"), ("model.safetensors", "config.json")
HIDDEN = "hidden files and folders"
Contents = Iterator[tuple[str, bytes]]


def _wanted(name: str) -> bool:
    return not any(part.startswith(".") or part == "__MACOSX" for part in name.split("/"))


def clean(name: str) -> str:
    """The name as every system would spell it."""
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
    return unicodedata.normalize("NFC", "/".join(parts))


def walk(
    folder: str, passed: Counter[str], prefix: str = "", above: tuple[str, ...] = ()
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Each file's name below `folder`, in a fixed order. Links are followed, but not in circles."""
    if (real := os.path.realpath(folder)) in above:
        return
    with os.scandir(folder) as found:
        entries = sorted(found, key=lambda entry: entry.name, reverse=True)
    if any(all(os.path.exists(os.path.join(folder, name)) for name in signs) for signs in OWN_FOLDERS):
        passed["folders of scm's own runs and models"] += 1
        return
    while entries:
        entry = entries.pop()
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            passed[HIDDEN] += 1
        elif entry.is_symlink() and not os.path.exists(entry):
            passed["links that lead nowhere"] += 1
        elif entry.is_dir():
            yield from walk(entry.path, passed, f"{prefix}{entry.name}/", (*above, real))
        elif entry.is_file():
            yield unicodedata.normalize("NFC", prefix + entry.name), entry


def names(source: Path, passed: Counter[str]) -> list[str]:
    """The sorted names, without the clutter that macOS and editors leave. `passed` counts that in an archive."""
    if source.is_dir():
        return _sort_unique_names([name for name, _ in walk(str(source), Counter())], source)
    found = []
    total = 0
    limit = max(LARGEST_FILE, MOST_EXPANSION * source.stat().st_size)
    with explained(f"cannot read {source}"):
        for name, size in _members(source, passed):
            total += size
            require(size <= LARGEST_FILE, f"{name} in {source} is over the limit of {LARGEST_FILE >> 30} GiB a file")
            require(total <= limit, f"{source} unpacks to over {MOST_EXPANSION} times its size, which is the limit")
            require(".." not in name.split("/"), f"{source} holds {name}, which points outside it")
            if _wanted(name):
                found.append(name)
            else:
                passed[HIDDEN] += 1
    return _sort_unique_names(found, source)


def _sort_unique_names(names: list[str], source: Path) -> list[str]:
    """Two names in a directory can be equal after Unicode normalization."""
    if len(set(names)) < len(names):
        raise UserError(f"{source} holds two files of the same name, {Counter(names).most_common(1)[0][0]}")
    return sorted(names)


def _members(source: Path, skipped: Counter[str]) -> Iterator[tuple[str, int]]:
    if source.suffix.lower() == ".zip":
        with zipfile.ZipFile(source) as zipped:
            yield from ((clean(m.filename), m.file_size) for m in zipped.infolist() if not m.is_dir())
    else:
        with tarfile.open(source) as tar:
            for member in tar:
                if member.isfile() or member.islnk():
                    yield clean(member.name), member.size
                elif member.issym():
                    skipped["symbolic links in archives"] += 1


def read(source: Path, wanted: Collection[str]) -> Contents:
    """The names and contents of `wanted`, in the order that is fastest to read."""
    return reader(source)(wanted) if wanted else iter(())


def can_skip(source: Path) -> bool:
    """Whether some files can be read without passing over those before them."""
    return source.is_dir() or source.suffix.lower() == ".zip"


def reader(source: Path) -> Callable[[Collection[str]], Contents]:
    """For many calls of `read`. It lists the source once."""
    if source.is_dir():
        respelled = {name: entry.path for name, entry in walk(str(source), Counter()) if not entry.path.endswith(name)}
        return lambda wanted: ((name, _content(respelled.get(name) or f"{source}/{name}")) for name in sorted(wanted))
    if can_skip(source):
        zipped = zipfile.ZipFile(source)
        members = {clean(member.filename): member for member in zipped.infolist()}
        return lambda wanted: ((name, zipped.read(members[name])) for name in sorted(wanted))
    return partial(_from_tar, source)


def _content(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        small = os.fstat(file.fileno()).st_size <= LARGEST_FILE
        require(small, f"{path} is over the limit of {LARGEST_FILE >> 30} GiB a file")
        return file.read()


def _from_tar(source: Path, wanted: Collection[str]) -> Contents:
    with tarfile.open(source) as tar:
        for member in tar:
            if (name := clean(member.name)) in wanted and (content := tar.extractfile(member)):
                yield name, content.read()
