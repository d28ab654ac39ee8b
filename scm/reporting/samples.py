"""Samples to disk, a batch at a time, so that memory does not grow with their number."""

import json
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from posixpath import dirname, splitext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scm.data.decoding import is_image
from scm.data.form import Form, to_bytes
from scm.errors import require
from scm.models.sampler import Job
from scm.reporting import pictures
from scm.runtime import processes
from scm.runtime.console import progress
from scm.runtime.files import GRID_MARK, MARK, check_replaceable, names_a_file, replacing, write_text

MOST_IN_GRID = 4096
LIST = "metadata.jsonl"  # as the Hub's image folders have it


def write(
    job: Job, out: Path, batch: int | None = None, columns: int | None = None, cond_names: Sequence[str] = ()
) -> None:
    """A grid for a `.png`, `arr_0` for an `.npz`, and else a folder with one PNG an image.

    Each has the samples' labels or prompts too, and the entry of `cond_names` for each sample's cond. In a directory,
    a sample of an image cond takes that image's name.
    """
    n = job.n
    form = job.model.info.form
    labels = job.labels()
    texts = {"label": [] if labels is None else [form.classes[label] for label in labels], "prompt": job.prompts()}
    if cond_names and job.table:
        texts["cond"] = [cond_names[index] for index in job.table.index]
    texts = {key: values for key, values in texts.items() if values}
    kind = "folder" if out.is_dir() else out.suffix.lower()
    if kind in (".png", ".npz"):
        fits = kind == ".npz" or n <= MOST_IN_GRID or len(form.shape) < 3
        require(fits, f"a grid holds up to {MOST_IN_GRID} images: give an .npz or a folder as --out")
        check_replaceable(out)
    else:
        require(not names_a_file(out), f"--out must be a .png, an .npz or a folder, and is {out}")
        require(form.pictures, "this model makes float data: give an .npz or a .png as --out")
        file_names = _choose_file_names(texts.get("cond", []), n)
        taken = out.is_file() or any(out.glob("*.[pP][nN][gG]"))
        taken = taken or any(os.path.lexists(out / name) for name in file_names if "/" in name)
        require(not any(processes.gather(taken)), f"{out} is a file, or holds pictures already: choose another --out")
        require(not any(processes.gather(bool(texts) and (out / LIST).exists())), f"{out / LIST} would be replaced")
    checked = _checked(job.batches(batch), n, form)
    if processes.rank():
        for _ in checked:
            pass
    elif kind == ".png":
        notes = {f"{key}s": json.dumps(values) for key, values in texts.items()}
        pictures.save(pictures.overview(torch.cat(list(checked)), form, columns), out, GRID_MARK, **notes)
    elif kind == ".npz":
        arrays: dict[str, Any] = {} if labels is None else {"labels": labels, "classes": form.classes}
        arrays |= {"prompts": texts["prompt"]} if "prompt" in texts else {}
        arrays |= {"cond_names": texts["cond"]} if "cond" in texts else {}
        _archive((part.permute(0, 2, 3, 1) if form.pictures else part for part in checked), n, out, arrays)
    else:
        for directory in {dirname(name) for name in file_names}:
            (out / directory).mkdir(parents=True, exist_ok=True)
        for name, pixels in zip(file_names, chain.from_iterable(checked), strict=True):
            pictures.to_image(pixels).save(out / name, compress_level=3)
        if texts:
            rows = ({"file_name": file_names[i]} | {key: values[i] for key, values in texts.items()} for i in range(n))
            write_text(out / LIST, "".join(json.dumps(row) + "\n" for row in rows))


def _choose_file_names(cond_names: list[str], sample_count: int) -> list[str]:
    """Name each sample after its cond if that is an image, and else by its index.

    The names keep the input's suffix, or also get the index, where they would otherwise collide on any file system.
    """
    if not (cond_names and all(map(is_image, cond_names))):
        return [f"{index:06d}.png" for index in range(sample_count)]
    stems = [splitext(name)[0] for name in cond_names]
    for candidates in stems, cond_names:
        if len(set(map(str.casefold, candidates))) == sample_count:
            return [f"{name}.png" for name in candidates]
    return [f"{stem}-{index:06d}.png" for index, stem in enumerate(stems)]


def _checked(batches: Iterable[Tensor], n: int, form: Form) -> Iterator[Tensor]:
    with progress("Sampling", n) as advance:
        for batch in batches:
            require(batch.isfinite().all(), "the model makes samples that are not finite")
            yield to_bytes(batch) if form.pictures else batch
            advance(len(batch))


def _archive(batches: Iterator[Tensor], n: int, out: Path, others: Mapping[str, Any]) -> None:
    with replacing(out) as partial, zipfile.ZipFile(partial, "w") as archive:
        archive.comment = MARK.encode()
        with archive.open("arr_0.npy", "w", force_zip64=True) as file:
            first = next(batches)
            header = {"descr": first.numpy().dtype.str, "fortran_order": False, "shape": (n, *first.shape[1:])}
            np.lib.format.write_array_header_1_0(file, header)
            for batch in chain([first], batches):
                file.write(batch.contiguous().numpy().tobytes())
        for name, values in others.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, values)
