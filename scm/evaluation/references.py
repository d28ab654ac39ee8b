"""The data that a model is scored against, and the conditions that its samples take from it."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from scm.data import pairing, prompts, sources
from scm.data.captions import is_prompt_file
from scm.data.dataset import Dataset, DataSettings
from scm.data.form import Form
from scm.errors import UserError, require
from scm.evaluation.data_errors import rewrite_data_errors
from scm.evaluation.reference_statistics import ReferenceStatistics, has_real_samples, read_statistics
from scm.models.model import Model
from scm.runtime.console import say


def make_empty_dataset(form: Form) -> Dataset:
    return Dataset(np.empty((0, *form.shape)), None, form, "")


def get_sample_form(model: Model) -> Form:
    """The form of the model's samples after any VAE has decoded them, without their conditions."""
    form = model.info.form
    if model.vae:
        return Form((3, *(side * model.vae.factor for side in form.shape[1:])), form.sigma_data)
    return replace(form, classes=(), shares=(), cond=None)


def load_scoring_data(
    model: Model,
    source: str | None,
    statistics: ReferenceStatistics | None,
    trained_on: str | None,
    cond: str | None,
    inspect: bool = False,
) -> Dataset:
    """The data of a `Scorer`. `statistics` are those in `source`.

    If `source` has no samples, the training data is read for its captions or conds, or to `inspect` samples against.
    """
    if has_real_samples(statistics):
        return conditioned_data(model, source, cond)
    needs_conditions = model.info.encoder or model.info.form.cond
    require(model.info.form.cond or not cond, "this model takes no cond")
    try:
        if needs_conditions or inspect:
            require(trained_on or model.info.source, "the training data is not available")
            return conditioned_data(model, trained_on, cond)
    except UserError as error:
        require(not needs_conditions, f"{source} has no captions or conds to sample with, and {error}")
        say(f"Real samples and the search for copies are left out: {error}")
    return make_empty_dataset(get_sample_form(model))


def reference_data(
    model: Model, source: str | None, labels: bool = False, captions: bool = False, cond: str | None = None
) -> Dataset:
    """`source`, read as the model's own data was, at the size of its samples."""
    sources.check_name(source, "the data to compare with")
    form = model.info.form
    source = source or model.info.source
    if source is None:
        raise UserError("this model does not name its data: give --data")
    require(not is_prompt_file(source), f"{source} holds prompts, and no pictures to compare with: give --data")
    shape = get_sample_form(model).shape
    square = form.pictures and shape[1] == shape[2]
    channels: Any = shape[0] if form.pictures or (len(shape) == 3 and shape[0] == 4) else None
    settings = DataSettings(source, shape[1] if square else None, channels, labels=labels, sigma_data=form.sigma_data)
    settings = replace(settings, captions=captions, caption=model.info.caption, cond=cond)
    load = partial(sources.load, allow_unmatched_rows=True)  # which an earlier run may have trained beside
    with rewrite_data_errors():
        try:
            data = load(replace(settings, range=(form.range[0], form.range[1]) if form.range else None))
        except UserError:
            if not form.range:
                raise
            data = load(settings)  # other data need not have that range
    if data.passed and not (labels or captions or cond or read_statistics(source)):
        say(f"{source}: {data.description()[-1]}")
    fits = data.form.shape == shape and data.form.pictures == form.pictures and data.form.layout == form.layout
    require(fits, f"{source} has samples of another kind or shape, {data.form.shape}, than the model's {shape}")
    return pairing.attached(data, settings)


def conditioned_data(model: Model, source: str | None, cond: str | None = None) -> Dataset:
    """With all that the model is conditioned on. Labels are left out if the data has none that fit."""
    form = model.info.form
    require(form.cond or not cond, "this model takes no cond")
    if model.info.encoder:
        return reference_data(model, source, captions=True)
    if form.cond:
        data = reference_data(model, source, labels=bool(form.classes), cond=cond or "auto")
        advice = "give an .npz with one, or a folder of pictures as --cond (cond=)"
        require(data.form.cond, f"{source} has no cond: {advice}")
        assert data.form.cond
        ours, theirs = form.cond.description, data.form.cond.description
        require(ours == theirs, f"this model's cond is {ours}, and that of {source} is {theirs}")
        return data.in_classes(form.classes, "this model")
    if form.classes:
        try:
            return reference_data(model, source, labels=True).in_classes(form.classes, "this model")
        except UserError:
            data = reference_data(model, source)
            say("Whether samples follow their labels is not checked: the data does not have the model's classes.")
            return data
    return reference_data(model, source)


def conditioned(model: Model, data: Dataset) -> Model:
    """A model is scored on the data's captions or conds. If it stores no shares of its classes, it takes the data's."""
    form = model.info.form
    if data.captions and (encoder := model.info.encoder):
        return model.but(examples=prompts.encoded(data.captions, encoder, model.device, model.precision()))
    if form.cond and (conds := data.conds):
        return model.but(examples=replace(conds, form=form, labels=conds.labels if form.classes else None))
    if form.shares or data.form.classes != form.classes:
        return model
    return model.but(info=replace(model.info, form=replace(form, shares=data.form.shares)))
