"""The samples in which to search for copies, and whether they are the model's training data."""

from dataclasses import replace
from typing import NamedTuple

from scm.data import holdout
from scm.data.dataset import Dataset
from scm.errors import UserError
from scm.evaluation.references import reference_data
from scm.models.model import Model
from scm.runtime.console import say


class TrainingData(NamedTuple):
    """With a `problem`, `dataset` is other data: a copy found in it counts, but finding none proves nothing."""

    dataset: Dataset
    problem: str | None = None  # appears in shared reports, so it names no path


def find_training_data(model: Model, trained_on: str | None, data: str | None, reference: Dataset) -> TrainingData:
    """Return `trained_on`, the model's built-in data or `reference`, whichever has the model's `sample_digest`.

    `reference` is the content of `data`. For a model without a digest, `trained_on` is accepted unverified.
    """
    info = model.info
    source = trained_on or info.source
    candidate = reference if source else None
    if source and source != (data or info.source):
        try:
            candidate = reference_data(model, source, labels=bool(info.form.classes), captions=bool(info.encoder))
        except UserError as error:
            say(f"The training data cannot be read: {error}")
            candidate = None
    if candidate and (source == info.source or info.sample_digest in (None, candidate.digest)):
        return _mark_held_out(candidate, info.held_out)
    if reference.digest == info.sample_digest:
        return _mark_held_out(reference, info.held_out)
    if not info.sample_digest:
        return TrainingData(reference, "the model does not record its training data, which trained_on= names in Python")
    problem = "has changed since training" if candidate else "is not available"
    return TrainingData(reference, f"the training data {problem} (give the original as --data)")


def _mark_held_out(dataset: Dataset, held_out_count: int) -> TrainingData:
    return TrainingData(replace(dataset, held=holdout.pick(dataset, held_out_count)[1]))
