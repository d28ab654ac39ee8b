"""The cache of captions that a pipeline's text encoders have encoded. Each caption is encoded once per pipeline."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import cache
from itertools import accumulate, batched, count, takewhile
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

from scm.data.parts import process_parts
from scm.errors import UserError, require
from scm.pipelines.text import Encoder, Prompts
from scm.runtime.files import cache_folder, digest, write_text

TEXTS_PER_PART = 1024
Encode = Callable[[Sequence[str]], Iterable[np.ndarray]]


def encoded(captions: Sequence[str], encoder: Encoder, device: torch.device, precision: str) -> Prompts:
    """Encode the captions that are not in the cache yet. The text encoders are loaded only if there are any."""
    directory = cache_folder("captions") / digest(encoder.base.text_digest, encoder.family.text(), precision)
    directory.mkdir(exist_ok=True)
    table = EmbeddingTable(directory)
    with ExitStack() as stack:
        load_encoder = cache(lambda: stack.enter_context(encoder.loaded(device, precision)))
        texts, values, row_indices = table.look_up(captions, lambda texts: load_encoder()(texts))
    return Prompts(texts, values, row_indices, encoder.family.text())


class EmbeddingTable:
    """An append-only array on disk with one row per text. Rows never move, so a reader's memory map stays valid.

    `N.texts.json` reserves the next rows for the texts of part N. `N.json`, which holds the dtype and width of those
    rows, exists once they are written. Processes share the parts, and an interruption loses only those in progress.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.values_path = directory / "values.bin"

    def look_up(self, captions: Sequence[str], encode: Encode) -> tuple[list[str], np.ndarray, np.ndarray]:
        """Return the table's texts, its values, and the row index of each caption. Missing rows are encoded first."""
        parts = self._reserve_rows(captions)
        texts = [text for part in parts for text in part]
        offsets = list(accumulate(map(len, parts), initial=0))
        index_by_text = {text: index for index, text in enumerate(texts)}
        row_indices = np.array([index_by_text[caption] for caption in captions])
        part_indices = np.unique(np.searchsorted(offsets, row_indices, side="right") - 1).tolist()
        pending = {index: len(parts[index]) for index in part_indices if not self._get_marker(index).exists()}

        def write_part(index: int, advance: Callable[[int], None]) -> None:
            remaining_count = sum(size for other, size in pending.items() if other >= index)
            self._write_part(index, parts[index], offsets[index], remaining_count, encode, advance)

        if pending:
            title = "Encoding the captions"
            process_parts(self.directory, pending, title, lambda index: self._get_marker(index).exists(), write_part)
        layout = json.loads(self._get_marker(part_indices[-1]).read_text(encoding="utf-8"))
        row_count = offsets[part_indices[-1] + 1]
        values = np.memmap(self.values_path, layout["dtype"], "r", shape=(row_count, layout["width"]))
        return texts[:row_count], values, row_indices

    def _get_marker(self, part_index: int) -> Path:
        return self.directory / f"{part_index}.json"

    def _get_texts_path(self, part_index: int) -> Path:
        return self.directory / f"{part_index}.texts.json"

    def _reserve_rows(self, captions: Sequence[str]) -> list[Sequence[str]]:
        """Append parts for the captions that have no row, and return the texts of all parts."""
        with FileLock(self.directory / "table.lock"):
            paths = list(takewhile(Path.exists, map(self._get_texts_path, count())))
            if not self.values_path.exists():  # the user may delete the one large file
                for marker in map(self._get_marker, range(len(paths))):
                    marker.unlink(missing_ok=True)
                self.values_path.touch()
            parts = [json.loads(path.read_text(encoding="utf-8")) for path in paths]
            known = {text for part in parts for text in part}
            for part in batched((text for text in dict.fromkeys(captions) if text not in known), TEXTS_PER_PART):
                write_text(self._get_texts_path(len(parts)), json.dumps(part))
                parts.append(part)
        return parts

    def _write_part(
        self,
        part_index: int,
        texts: Sequence[str],
        first_row: int,
        remaining_count: int,
        encode: Encode,
        advance: Callable[[int], None],
    ) -> None:
        """`remaining_count` rows, including those of this part, must fit on the disk."""
        with self.values_path.open("r+b") as file:
            for index, (text, row) in enumerate(zip(texts, encode(texts), strict=True)):
                if index == 0:
                    self._check_free_space(remaining_count * row.nbytes)
                    file.seek(first_row * row.nbytes)
                if not np.isfinite(row).all():
                    raise UserError(f"the embedding of the caption '{text[:80]}' holds a NaN or an infinity")
                file.write(row.tobytes())
                advance(1)
            file.flush()
            os.fsync(file.fileno())
        write_text(self._get_marker(part_index), json.dumps({"dtype": row.dtype.str, "width": row.size}))

    def _check_free_space(self, byte_count: int) -> None:
        size = f"the encoded captions need {byte_count / 2**30:.1f} GiB"
        require(byte_count < shutil.disk_usage(self.directory).free, f"{size}, more than is free in {self.directory}")
