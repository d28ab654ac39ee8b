"""From a name or a path to decoded samples."""

import hashlib
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from scm.data import arrays, captions, decoding, entries, images, layout, parquet, public, synthetic, tables
from scm.data.cache import cached
from scm.data.caption_files import CAPTION_SUFFIXES
from scm.data.dataset import Dataset, DataSettings, Rows
from scm.errors import UserError, explained, require

SYNTHETIC = {"shapes": 0, "shapes-test": 1, "ring": 0, "ring-test": 1}  # each with its seed
PUBLIC = {"cifar10": public.find_cifar10, "fashion-mnist": public.find_fashion_mnist}
NAMES = (*SYNTHETIC, *PUBLIC)
ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".txz", ".tar.bz2", ".tbz2")
READ = (*decoding.EXTENSIONS, *ARCHIVES, ".gz", ".parquet", ".cls", ".json", ".bin")  # of the files in a folder
READER_VERSION = 3  # increment it when a source is read differently, to replace its cache entry
MOST_PREVIEWS = 8  # images that lie beside shards only to show them


def check_name(source: str | None, key: str = "data.source") -> None:
    """For a source that the user gave, and not a recipe or a model."""
    both = source in NAMES and Path(str(source)).exists()
    advice = f"write ./{source} for yours, or work from another folder for the built-in one"
    require(not both, f"{key}, {source}, is both a built-in data set and a path here: {advice}")


def locate(source: str | None) -> Path:
    if not source:
        raise UserError("this recipe needs your data: give data.source=PATH")
    path = PUBLIC[source]() if source in PUBLIC else Path(source).expanduser()
    require(path.exists(), f"no such data: {source} is neither a path nor one of {', '.join(NAMES)}")
    return path


def load(settings: DataSettings, allow_unmatched_rows: bool = False) -> Dataset:
    """The samples, before any VAE.

    A metadata row that matches no image is an error. With `allow_unmatched_rows` it is only counted, which suits a
    resumed run, whose digest shows whether a sample is missing.
    """

    def check_rows[T: (Rows, Dataset)](rows: T) -> T:
        if rows.unmatched_rows_error and not allow_unmatched_rows:
            raise UserError(rows.unmatched_rows_error)
        return rows

    source = str(settings.source)
    options: tuple[object, ...] = (settings.size, settings.channels, settings.labels, settings.range)
    if settings.captions:
        options += (settings.caption,)
    require(not settings.range or settings.range[0] < settings.range[1], "data.range must be [low, high]")
    passed: Counter[str] = Counter()
    with explained(f"cannot read {source}"):
        if source in SYNTHETIC:
            data = cached((source, options), source, lambda: _synthetic(source, settings))
        else:
            path = locate(settings.source)
            key = (os.fsencode(path.resolve()), options, source in PUBLIC)
            stamp = fingerprint(path, passed, READ + CAPTION_SUFFIXES if settings.captions else READ)
            if path.is_file() and path.suffix.lower() == ".npy":
                rows = arrays.from_numpy(path, settings)
                in_place = rows.samples if isinstance(rows.samples, np.ndarray) else None
                data = cached(key, source, lambda: rows, stamp, in_place)
            else:
                data = check_rows(cached(key, source, lambda: check_rows(_read(path, settings)), stamp))
    found = len(data.form.classes)
    expected = not settings.labels or settings.classes in (None, found)
    require(expected, f"data.classes is {settings.classes}, but {source} has {found} classes")
    require(not settings.flip or len(data.form.shape) == 3, "data.flip=true needs images")
    if settings.captions and not data.captions:
        collector = captions.CaptionCollector(settings.caption)
        for _ in range(len(data)):
            collector.add_caption(None, f"sample 0 of {source}")
        data = replace(data, captions=collector.captions, caption_notes=collector.get_notes())
    form = replace(data.form, sigma_data=settings.sigma_data, range=settings.range or ())
    return replace(data, form=form, passed=dict(Counter(data.passed) + passed))


def _synthetic(name: str, settings: DataSettings) -> Rows:
    if name.startswith("ring"):
        return arrays.from_array(*synthetic.ring(50_000, SYNTHETIC[name]), settings)
    values, labels, texts = synthetic.shapes(20_000, settings.size or 16, SYNTHETIC[name])
    rows = arrays.from_array(values, labels, settings, list(synthetic.SHAPES))
    return replace(rows, captions=texts if settings.captions else [])


def fingerprint(path: Path, passed: Counter[str], read: tuple[str, ...] = READ) -> str:
    """Changes with any file. A copy that restores the modification time cannot restore the change time."""
    content = hashlib.sha256(b"%d" % READER_VERSION)
    for name, file in entries.walk(str(path), passed) if path.is_dir() else [("", path)]:
        if not name or name.lower().endswith(read) or "." not in file.name:  # a growing log changes nothing
            stat = file.stat()
            content.update(b"%d %d %d %d" % (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino))
        content.update(name.encode(errors="surrogateescape") + b"\0")
    return content.hexdigest()


def _read(path: Path, settings: DataSettings) -> Rows:
    suffix = path.suffix.lower() if path.is_file() else None
    passed = Counter[str]()
    if suffix == ".npz":
        return arrays.from_numpy(path, settings)
    if suffix == ".parquet":
        return parquet.read_shards([parquet.read_footer(path)], settings, passed)
    if suffix in tables.SUFFIXES:
        return tables.from_table(path, settings)
    known = path.is_dir() or path.name.lower().endswith(ARCHIVES)
    require(known, f"{path} is not a folder, a zip or tar archive, .npy, .npz, .csv or .parquet")
    names = entries.names(path, passed)
    if batches := [name for name in names if "data_batch_" in name and public.CIFAR_BATCH.fullmatch(name)]:
        return public.from_cifar(path, batches, settings)
    if path.is_dir() and public.IDX_IMAGES in names:
        return public.from_idx(path, settings, public.FASHION_CLASSES if settings.source in PUBLIC else None)
    sharded = _from_shards(path, names, settings) if path.is_dir() else None
    return sharded or images.from_files({path: names}, settings, passed)


def _from_shards(folder: Path, names: list[str], settings: DataSettings) -> Rows | None:
    """The folder's Parquet files or its archives, if they hold more images than lie loose in it."""
    packed = {name for name in names if name.lower().endswith((*ARCHIVES, ".parquet"))}
    packed = {name for name in packed if not name.endswith("metadata.parquet")}
    if not packed:
        return None
    loose = set(filter(decoding.is_image, names))
    paths = {}
    weight = 0
    for name, entry in entries.walk(str(folder), Counter()):
        if name in packed:
            paths[name] = Path(entry)
            weight += entry.stat().st_size
        elif name in loose:
            weight -= entry.stat().st_size
    if len(loose) > MOST_PREVIEWS and weight < 0:
        return None
    passed: Counter[str] = Counter()
    footers = {name: parquet.read_footer(paths[name]) for name in sorted(packed) if name.lower().endswith(".parquet")}
    counts = {name: footer.count_images() for name, footer in footers.items()}
    contents = {}
    if not any(counts.values()):
        contents = {name: entries.names(paths[name], passed) for name in sorted(packed.difference(counts))}
        counts = {name: sum(map(decoding.is_image, inside)) for name, inside in contents.items()}
    if sum(counts.values()) <= len(loose):
        return None
    shards = layout.training_shards([name for name in counts if counts[name]], folder, passed)
    other_names = [name for name in names if not counts.get(name)]
    images.count_by_suffix(other_names, passed)
    if contents:
        return images.from_files({paths[name]: contents[name] for name in shards}, settings, passed, other_names)
    return parquet.read_shards([footers[name] for name in shards], settings, passed)
