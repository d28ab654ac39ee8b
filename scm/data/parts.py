"""Filling one `.npy` in parts. Any processes that see the same cache share them, and a kill loses only those in hand.

A process takes a part by its lock, which the system releases when it dies. So none waits on a clock, or for the dead.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock, Timeout

from scm.errors import require
from scm.runtime.console import progress
from scm.runtime.files import write_text

Notes = dict[str, Any]  # as JSON holds them
Samples = Iterable[tuple[int, np.ndarray]]  # each with its row
VALUES = "values.npy"


@dataclass(frozen=True)
class Parts:
    sizes: list[int]
    read: Callable[[int, Notes], Samples]  # a part, by its number. It may note what it meets.
    conclude: Callable[[list[Notes]], None] = lambda _: None  # sees the notes of all, and may refuse the data

    @classmethod
    def even(cls, count: int, size: int, read: Callable[[range], Iterable[np.ndarray]]) -> Self:
        ranges = [range(first, min(count, first + size)) for first in range(0, count, size)]
        return cls(list(map(len, ranges)), lambda number, _: zip(ranges[number], read(ranges[number]), strict=True))


class Workshop:
    """A folder with the array as far as it is filled, and the notes of each part that is done."""

    def __init__(self, folder: Path, parts: Parts, title: str) -> None:
        self.folder = folder
        self.parts = parts
        self.title = title
        self.array = folder / VALUES

    def open(self) -> None:
        if not self.array.exists():
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder.mkdir()
            self.array.touch()

    def _notes(self, number: int) -> Path:
        return self.folder / f"{number}.json"

    def work(self, is_over: Callable[[], bool]) -> None:
        def is_done(number: int) -> bool:
            return self._notes(number).exists() or is_over()

        process_parts(self.folder, dict(enumerate(self.parts.sizes)), f"Reading {self.title}", is_done, self._fill)

    def _fill(self, number: int, advance: Callable[[int], None]) -> None:
        notes: Notes = {}
        write(self.array, self.parts.read(number, notes), sum(self.parts.sizes), self.title, advance)
        write_text(self._notes(number), json.dumps(notes))

    def conclude(self) -> None:
        numbers = range(len(self.parts.sizes))
        self.parts.conclude([json.loads(self._notes(number).read_text(encoding="utf-8")) for number in numbers])


def process_parts(
    lock_directory: Path,
    sizes: dict[int, int],
    title: str,
    is_done: Callable[[int], bool],
    process_part: Callable[[int, Callable[[int], None]], None],
) -> None:
    """Call `process_part(index, advance)` for each index in `sizes` that is not done, while holding its lock.

    The first pass skips the parts that other processes have locked, and the second waits for them.
    """
    remaining = dict(sizes)
    with progress(title, sum(sizes.values())) as advance:
        for is_blocking in (False, True):
            for index in list(remaining):
                try:
                    lock = FileLock(lock_directory / f"{index}.lock").acquire(timeout=-1 if is_blocking else 0)
                except Timeout:
                    continue
                with lock:
                    if is_done(index):
                        advance(remaining[index])
                    else:
                        process_part(index, advance)
                del remaining[index]


def write(path: Path, samples: Samples, count: int, title: str, advance: Callable[[int], None]) -> None:
    """Some of the `count` samples of an array, each as it comes, so that memory stays bounded."""
    rest = iter(samples)
    if not (begun := next(rest, None)):
        return
    _, first = begun
    needed = first.nbytes * count
    fits = path.stat().st_size or needed < shutil.disk_usage(path.parent).free
    require(fits, f"{title} decodes to {needed / 2**30:.1f} GiB, more than is free in {path.parent}")
    header = {"descr": first.dtype.str, "fortran_order": False, "shape": (count, *first.shape)}
    with path.open("r+b") as file:
        np.lib.format.write_array_header_1_0(file, header)
        start = file.tell()
        expected = done = 0
        for done, (row, sample) in enumerate(chain([begun], rest), 1):
            if row != expected:
                file.seek(start + row * first.nbytes)
            file.write(sample.tobytes())
            expected = row + 1
            if done % 64 == 0:
                advance(64)
        advance(done % 64)
        file.flush()
        os.fsync(file.fileno())
