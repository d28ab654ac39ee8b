"""Images in Parquet, as the Hugging Face Hub and img2dataset store them. One file is open at a time."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from scm.data import captions, images
from scm.data.arrays import numbered
from scm.data.dataset import DataSettings, Rows
from scm.errors import UserError, explained, optional, require

BATCH_SIZE = 256  # rows
BINARY_TYPES = "binary", "large_binary", "binary_view"
LABEL_COLUMNS = "label", "labels", "fine_label"


@dataclass(frozen=True)
class Shard:
    """A Parquet file and its parsed footer."""

    path: Path
    metadata: Any
    schema: Any
    image_columns: list[str]

    def count_images(self) -> int:
        return self.metadata.num_rows if self.image_columns else 0


@contextmanager
def _open_file(path: Path, metadata: Any = None) -> Iterator[Any]:
    module = optional("pyarrow.parquet", "parquet")
    with explained(f"cannot read {path}"), module.ParquetFile(path, metadata=metadata) as file:
        yield file


def _is_image_type(type_name: str) -> bool:
    return type_name in BINARY_TYPES or (type_name.startswith("struct") and "bytes:" in type_name)


def _is_text_type(type_name: str) -> bool:
    return "string" in type_name and not _is_image_type(type_name)


def read_footer(path: Path) -> Shard:
    with _open_file(path) as file:
        schema = file.schema_arrow
        return Shard(path, file.metadata, schema, [field.name for field in schema if _is_image_type(str(field.type))])


def read_shards(shards: list[Shard], settings: DataSettings, skipped: Counter[str]) -> Rows:
    """Skip and count the rows with a null image, which img2dataset writes for failed downloads."""
    for shard in shards:
        if (column_count := len(shard.image_columns)) != 1:
            raise UserError(f"{shard.path} must have one column of images, not {column_count}: {shard.schema.names}")
    row_indices = [_find_image_rows(shard) for shard in shards]
    sizes = list(map(len, row_indices))
    offsets = list(accumulate(sizes, initial=0))
    if null_count := sum(shard.count_images() for shard in shards) - sum(sizes):
        require(sum(sizes), f"all {null_count:,} images in {settings.source} are null")
        skipped["rows with a null image"] += null_count

    rows = images.decoded(sizes, lambda part: _read_images(shards[part], offsets[part]), settings, skipped)
    if settings.captions:
        collector = captions.CaptionCollector(settings.caption)
        for shard, indices in zip(shards, row_indices):
            _collect_captions(shard, indices, collector, skipped)
        collector.update_rows(rows)
    if settings.labels:
        rows.labels, rows.classes = _read_labels(shards, row_indices)
    return rows


def _find_image_rows(shard: Shard) -> np.ndarray:
    """Return the indices of the non-null images. The column is read only if its statistics allow for nulls."""
    metadata = shard.metadata
    (name,) = shard.image_columns
    paths = [metadata.schema.column(index).path for index in range(metadata.num_columns)]
    leaf_index = next(index for index, path in enumerate(paths) if f"{path}.".startswith(f"{name}."))
    statistics = (metadata.row_group(index).column(leaf_index).statistics for index in range(metadata.num_row_groups))
    if not metadata.num_rows or all(entry is not None and entry.null_count == 0 for entry in statistics):
        return np.arange(metadata.num_rows)
    with _open_file(shard.path, metadata) as file:
        batches = file.iter_batches(BATCH_SIZE, columns=[name])
        return np.flatnonzero(np.concatenate([np.asarray(batch[0].is_valid()) for batch in batches]))


def _read_images(shard: Shard, offset: int) -> Iterator[images.Encoded]:
    path = str(shard.path)
    with _open_file(shard.path, shard.metadata) as file:
        batches = file.iter_batches(BATCH_SIZE, columns=shard.image_columns)
        cells = enumerate(cell for batch in batches for cell in batch[0].to_pylist())
        for sample_index, (row_index, cell) in enumerate((pair for pair in cells if pair[1] is not None), offset):
            content = cell["bytes"] if isinstance(cell, dict) else cell
            if content is None:
                problem = f"row {row_index} of {path} has no image bytes, only the path {cell.get('path')}"
                raise UserError(f"{problem}: embed the images, or give their directory as data.source")
            yield sample_index, f"in row {row_index} of {path}", content


def _collect_captions(
    shard: Shard, row_indices: np.ndarray, collector: captions.CaptionCollector, skipped: Counter[str]
) -> None:
    columns = {}
    cause = None
    if names := captions.find_caption_columns(shard.schema.names):
        with _open_file(shard.path, shard.metadata) as file:
            columns = file.read(names).to_pydict()
    elif unread := [field.name for field in shard.schema if _is_text_type(str(field.type))]:
        cause = captions.describe_unread_columns(unread)
        skipped[f"the text columns {', '.join(unread)}"] = len(unread)
    path = str(shard.path)
    for index in row_indices.tolist():
        location = f"row {index} of {path}"
        caption = captions.merge_caption_columns({name: cells[index] for name, cells in columns.items()}, location)
        collector.add_caption(caption, location, cause)


def _read_labels(shards: list[Shard], row_indices: list[np.ndarray]) -> tuple[list[int], list[str]]:
    schema = shards[0].schema
    name = next((name for name in LABEL_COLUMNS if name in schema.names), LABEL_COLUMNS[0])
    labels = []
    for shard, indices in zip(shards, row_indices):
        require(name in shard.schema.names, f"data.labels=true needs a column named {name} in {shard.path}")
        with _open_file(shard.path, shard.metadata) as file:
            column = file.read([name])[0].take(indices)
        if column.null_count:
            raise UserError(f"row {indices[column.to_pylist().index(None)]} of {shard.path} has no label")
        labels.append(column.to_numpy())
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return numbered(np.concatenate(labels), sum(map(len, row_indices)), features.get(name, {}).get("names"))
