"""Evaluation without a model: the scores of any generator's saved samples, and the statistics of a data set."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from scm.data import decoding, entries, sources
from scm.data.dataset import Dataset, DataSettings
from scm.errors import UserError, require
from scm.evaluation import features as networks
from scm.evaluation.data_errors import rewrite_data_errors
from scm.evaluation.reference_statistics import check_statistics_output, has_real_samples, read_statistics
from scm.evaluation.references import make_empty_dataset
from scm.evaluation.scores import Scorer, check_sample_count
from scm.models import pipeline
from scm.models.standing import Score
from scm.runtime import processes
from scm.runtime.console import say

ARRAY_SUFFIXES = ".npz", ".npy"
MODEL_FILES = "config.json", "config.yaml", "model/config.json"

type ValueRange = tuple[int, int] | None  # of integer pixels; None infers it from their type


def is_sample_source(source: str) -> bool:
    """Whether `source` names saved samples, and not a model."""
    path = Path(source).expanduser()
    if not path.is_dir():
        return path.name.lower().endswith((*ARRAY_SUFFIXES, *sources.ARCHIVES))
    is_model = any((path / name).exists() for name in MODEL_FILES) or pipeline.is_pipeline(path)
    return not is_model and any(decoding.is_image(name) for name, _ in entries.walk(str(path), Counter()))


def evaluate_samples(
    source: str | os.PathLike[str],
    data: str | None,
    *,
    n: int | None = None,
    size: int | None = None,
    sample_range: ValueRange = None,
    data_range: ValueRange = None,
    features: str | None = None,
    weights: str | None = None,
    metrics: Sequence[str] = ("fd",),
    reference_count: int | None = None,
    statistics_path: Path | None = None,
) -> Score:
    """Score `n` random samples of `source`, or all. `size` center-crops and resizes both the samples and the data."""
    if data is None:
        raise UserError(f"{source} has samples, which need data or statistics to compare with: give --data")
    require(Path(source).expanduser().exists(), f"no such samples: {source}")
    sources.check_name(data, "the data to compare with")
    require(has_real_samples(read_statistics(source)), f"{source} has statistics and no samples: give it as --data")
    check_statistics_output(statistics_path, data)
    statistics = read_statistics(data)
    if statistics:
        statistics.check_options(metrics, reference_count)
    samples = _load_dataset(str(source), size, sample_range, "--sample-range")
    sample_count = len(samples) if n is None else n
    require(sample_count <= len(samples), f"--n is {n}, and {source} has {len(samples):,} samples")
    check_sample_count(sample_count)

    has_data = has_real_samples(statistics)
    require(has_data or not data_range, f"--data-range has no effect, since {data} has no samples: leave it out")
    data_shape = statistics.shape if statistics else _read_first_shape(data, data_range)
    if samples.form.pictures and data_shape:
        is_grayscale = data_shape[0] == 1 and all((image == image[0]).all() for image in samples.values)
        samples = _load_dataset(str(source), size, sample_range, "--sample-range", 1 if is_grayscale else 3)
    device = processes.start()
    network = networks.chosen(features, weights, samples.form, device, statistics, prefer_inception=True)
    reference = make_empty_dataset(samples.form)
    if has_data:
        reference = _load_reference(data, data_shape, samples, size, data_range)
    scorer = Scorer(reference, network, metrics, device, reference_count, statistics)
    scorer.log_workload(sample_count)
    if statistics_path:
        scorer.save_statistics(statistics_path)
    return scorer.score_dataset(samples, sample_count)


def save_data_statistics(
    data: str,
    path: Path,
    size: int | None,
    data_range: ValueRange,
    features: str | None,
    weights: str | None,
    reference_count: int | None,
) -> None:
    sources.check_name(data, "--data")
    check_statistics_output(path, data)
    dataset = _load_dataset(data, size, data_range, "--data-range")
    device = processes.start()
    network = networks.chosen(features, weights, dataset.form, device, prefer_inception=True)
    Scorer(dataset, network, ["fd"], device, reference_count).save_statistics(path)


def _load_dataset(
    source: str, size: int | None, value_range: ValueRange, range_option: str, channels: int | None = None
) -> Dataset:
    with rewrite_data_errors(range_option):
        dataset = sources.load(DataSettings(source, size, channels, value_range))  # type: ignore[arg-type]
    if dataset.passed and channels is None and not source.lower().endswith(ARRAY_SUFFIXES):
        say(f"{source}: {dataset.description()[-1]}")
    return dataset


def _read_first_shape(source: str, value_range: ValueRange) -> tuple[int, ...] | None:
    """The shape of the first sample as it is stored. None for built-in data, which is drawn at any size."""
    if source in sources.SYNTHETIC:
        return None
    path = sources.locate(source)
    if path.is_dir() or path.name.lower().endswith(sources.ARCHIVES):  # which can take hours to decode at full size
        for name, content in entries.read(path, [*filter(decoding.is_image, entries.names(path, Counter()))][:1]):
            return (3, *decoding.decode(content, name).size)
    with suppress(UserError):  # images of several sizes
        return sources.load(DataSettings(source, range=value_range)).form.shape
    return None


def _load_reference(
    source: str, stored_shape: tuple[int, ...] | None, samples: Dataset, size: int | None, value_range: ValueRange
) -> Dataset:
    """Larger images are resized to the samples' size, as for a model. Smaller ones are enlarged only by `size`."""
    form = samples.form
    is_resizable = form.pictures and form.shape[1] == form.shape[2]
    if is_resizable and stored_shape and len(stored_shape) == 3 and stored_shape[1:] != form.shape[1:]:
        sizes = "the samples are {} x {}, and the first image of {} is {} x {}".format(
            *form.shape[1:], source, *stored_shape[1:]
        )
        require(size or min(stored_shape[1:]) >= form.shape[1], f"{sizes}: give --size to resize both to one size")
        say(f"Note: {sizes}. The data is center-cropped and resized to the samples' size.")
    channels = form.shape[0] if form.pictures else None
    reference = _load_dataset(source, form.shape[1] if is_resizable else None, value_range, "--data-range", channels)
    advice = "save images as uint8 from 0 to 255" if reference.form.pictures != form.pictures else "give other --data"
    if form.pictures and reference.form.pictures:
        advice = "give --size to resize both to one size"
    is_same = (reference.form.description, reference.form.layout) == (form.description, form.layout)
    require(is_same, f"the samples are {form.description}, and {source} has {reference.form.description}: {advice}")
    return reference
