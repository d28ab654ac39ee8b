"""The commands that score a model: eval, report and tune."""

import json
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from scm.cli.options import (
    Batch,
    Data,
    Features,
    Guidance,
    Paired,
    Precision,
    Seed,
    Solver,
    Source,
    Steps,
    Trust,
    Weights,
    apart,
    check_sample_count,
    opened,
)
from scm.errors import UserError, explained, require

ReferenceCount = Annotated[int | None, Option(help="How many real samples to embed, chosen at random; by default all.")]
MODEL_OPTIONS = {
    "steps": None,
    "cond": None,
    "teacher": None,
    "seed": 0,
    "guidance": None,
    "solver": None,
    "precision": "auto",
    "batch": None,
}  # of `scm eval`, with their defaults


def evaluate(
    context: Context,
    source: Annotated[
        str | None,
        Argument(
            metavar="[MODEL|SAMPLES]", help="A model, or any generator's samples: an .npz or a directory of images."
        ),
    ] = None,
    steps: Annotated[str | None, Option(help="Such as 1,2, which is the default for a consistency model.")] = None,
    n: Annotated[
        int | None, Option(help="Samples a score; by default 50,000, or all of SAMPLES.", callback=check_sample_count)
    ] = None,
    data: Annotated[
        str | None,
        Option(help="The source, or an .npz with mu and sigma, to compare with; by default the training data."),
    ] = None,
    reference_count: ReferenceCount = None,
    save_statistics: Annotated[
        Path | None, Option(metavar="FILE.npz", help="Write the data's mu and sigma. It needs no MODEL or SAMPLES.")
    ] = None,
    size: Annotated[
        int | None, Option(min=1, max=4096, help="Center-crop and resize SAMPLES and the data to this side.")
    ] = None,
    sample_range: Annotated[
        str | None, Option(metavar="LOW,HIGH", help="The integer values of black and white in SAMPLES, such as 0,1.")
    ] = None,
    data_range: Annotated[
        str | None, Option(metavar="LOW,HIGH", help="The same for the data, without a MODEL.")
    ] = None,
    cond: Paired = None,
    features: Annotated[str | None, Option(help="inception (the default for images), dinov2, random or raw.")] = None,
    weights: Weights = None,
    metrics: Annotated[str, Option(help="Any of fd, kid, is and pr (precision and recall), or all.")] = "fd",
    teacher: Annotated[
        str | None, Option(metavar="MODEL", help="The diffusion model to score beside it: a run's own, or `none`.")
    ] = None,
    seed: Seed = 0,
    guidance: Guidance = None,
    solver: Solver = None,
    precision: Precision = "auto",
    batch: Batch = None,
    as_json: Annotated[bool, Option("--json", help="Print a list with an object for each score.")] = False,
    trust_code: Trust = False,
) -> None:
    """Score a model or saved samples against data or its statistics. A model is also checked for copies."""
    from scm.evaluation import sample_files, words
    from scm.runtime import hardware, processes

    options: dict[str, Any] = {"features": features, "weights": weights, "reference_count": reference_count}
    metric_names = [word.strip() for word in metrics.split(",")]
    scoring: dict[str, Any] = options | {"metrics": metric_names, "statistics_path": save_statistics}
    model_options = {name: context.params[name] for name in MODEL_OPTIONS}
    if source and not sample_files.is_sample_source(source):
        for option, value in ("--size", size), ("--sample-range", sample_range), ("--data-range", data_range):
            require(
                value is None, f"{option} has no effect on a model, whose data is read as in training: leave it out"
            )
        scoring["n"] = 50_000 if n is None else n
        return _evaluate_model(source, data, as_json, trust_code, **model_options, **scoring)
    for name, value in model_options.items():
        require(value == MODEL_OPTIONS[name], f"--{name} has no effect without a model: leave it out")
    loading_options: dict[str, Any] = {"size": size, "data_range": _parse_range(data_range, "--data-range")}
    hardware.tune_process()
    if source:
        loading_options["sample_range"] = _parse_range(sample_range, "--sample-range")
        score = sample_files.evaluate_samples(source, data, n=n, **loading_options, **scoring)
        if processes.rank() == 0:
            text = f"{words.summary(score)}\nProtocol: {words.protocol_line(score)}"
            print(json.dumps([score], indent=2) if as_json else text, flush=True)
    elif data and save_statistics:
        require(n is None, "--n has no effect without MODEL or SAMPLES: --reference-count limits the real samples")
        require(sample_range is None, "--sample-range has no effect without SAMPLES: --data-range applies to --data")
        sample_files.save_data_statistics(data, save_statistics, **loading_options, **options)
    else:
        raise UserError("give a MODEL or SAMPLES to score, or --data and --save-statistics")
    processes.finish()


def _parse_range(text: str | None, option: str) -> tuple[int, int] | None:
    if text is None:
        return None
    problem = f"{option} must be two integers LOW,HIGH with LOW < HIGH, and is {text}"
    try:
        low, high = map(int, text.strip("[]").split(","))
    except ValueError:
        raise UserError(problem) from None
    require(low < high, problem)
    return low, high


def _evaluate_model(
    source: str,
    data: str | None,
    as_json: bool,
    trust_code: bool,
    steps: str | None,
    cond: str | None,
    teacher: str | None,
    **options: Any,
) -> None:
    from scm.evaluation import examining, verdicts, words
    from scm.evaluation.reference_statistics import has_real_samples, read_statistics
    from scm.models import loading
    from scm.models.edm_pickle import is_edm_snapshot
    from scm.runtime import processes
    from scm.training import card
    from scm.training.provenance import Provenance
    from scm.training.published_fid import add_published_fid

    with explained("--steps must be whole numbers, such as 1,2"):
        counts = None if steps is None else [int(word) for word in steps.split(",")]
    model = opened(source, trust_code)
    past = Provenance.of(source)
    if teacher is None:
        theirs = past.teacher(model, trust_code)
    else:
        theirs = None if teacher.lower() in ("none", "null") else loading.load(teacher, "cpu", trust_code)
    has_data = has_real_samples(read_statistics(data))
    cond = cond or past.cond(data if has_data else None)
    if has_data:
        model = past.attach_sample_digest(model, data)
    found = examining.evaluate(
        model, data or past.data, cond=cond, teacher=theirs, trained_on=past.pictures, steps=counts, **options
    )
    found = add_published_fid(found, past.run, model.info)
    if processes.rank() == 0:
        verdict = [finding.text for finding in verdicts.findings(found[-1])]
        protocol = f"Protocol: {words.protocol_line(found[0])}"
        lines = [*map(words.summary, found), protocol, *words.describe_published(found), *verdict]
        print(json.dumps(found, indent=2) if as_json else "\n".join(lines), flush=True)
        if loading.is_local(source) and not is_edm_snapshot(source):
            home, _, snapshot = loading.find(source)
            if not snapshot and os.access(home, os.W_OK):
                card.add_scores(home, found)
    processes.finish()
    require(all(score["fd"] is not None for score in found), "the model makes samples that are not finite")


def report(
    sources: Annotated[list[str], Argument(metavar="MODEL...", help="Runs, or other models, to compare.")],
    out: Annotated[Path, Option(help="The page to write.")] = Path("report.html"),
    n: Annotated[
        int | None,
        Option(help="Samples a score; by default 512, or 64 for a model of latents.", callback=check_sample_count),
    ] = None,
    data: Data = None,
    reference_count: ReferenceCount = None,
    cond: Paired = None,
    features: Features = None,
    weights: Weights = None,
    seed: Seed = 0,
    guidance: Guidance = None,
    trust_code: Trust = False,
) -> None:
    """Tell whether a model is good. One page has a verdict, samples, copies and curves."""
    from scm.runtime import hardware, processes
    from scm.runtime.files import check_replaceable
    from scm.training import report, reviewing

    require(out.suffix.lower() in (".html", ".htm"), f"--out must end in .html, and is {out}")
    for source in sources:
        out = apart(out, source)
    check_replaceable(out)
    hardware.tune_process()
    subjects = reviewing.subjects(
        sources,
        data=data,
        cond=cond,
        n=n,
        network=features,
        weights=weights,
        seed=seed,
        guidance=guidance,
        reference_count=reference_count,
        trust_code=trust_code,
    )
    if processes.rank() == 0:
        report.write(subjects, out)
        for subject in subjects:
            print("\n  ".join([subject.name, *(finding.text for finding in report.verdict(subject))]))
        print("\n".join(filter(None, [report.comparison(subjects), f"Wrote {out}"])))
    processes.finish()


def tune(
    source: Source,
    steps: Steps = None,
    n: Annotated[int, Option(help="Samples a score.", callback=check_sample_count)] = 2048,
    data: Data = None,
    reference_count: ReferenceCount = None,
    cond: Paired = None,
    features: Features = None,
    weights: Weights = None,
    seed: Seed = 0,
    trust_code: Trust = False,
) -> None:
    """Search the sampling times, and the width of a run's average. Keep what is better on other noise too."""
    from scm.evaluation import features as networks
    from scm.evaluation import references, tuning
    from scm.evaluation.reference_statistics import has_real_samples, read_statistics
    from scm.evaluation.scores import Scorer
    from scm.models import loading, storage
    from scm.models.edm_pickle import is_edm_snapshot
    from scm.models.pipeline import is_pipeline
    from scm.models.snapshots import Snapshots
    from scm.training import card
    from scm.training.provenance import Provenance

    require(loading.is_local(source), f"{source} is no local folder, where scm tune stores its result")
    require(not is_edm_snapshot(source), f"scm tune stores its result in a model folder: run scm convert on {source}")
    advice = "tune the run that it came from, then export that again"
    require(
        not is_pipeline(loading.locate(source)), f"{source} is a diffusers pipeline, which stores no times: {advice}"
    )
    model = opened(source, trust_code)
    past = Provenance.of(source)
    home, _, snapshot = loading.find(source)
    kept = Snapshots(home.parent, snapshot or math.inf)
    has_snapshots = home.name == "model" and (snapshot or past.record.get("saved")) in kept.files()
    steps = model.info.steps if steps is None else steps
    has_times = tuning.has_times(model, steps)
    if has_times or not has_snapshots:
        tuning.check(model, steps)
    statistics = read_statistics(data)
    network = networks.chosen(features, weights, model.info.form, model.device, statistics)
    cond = cond or past.cond(data if has_real_samples(statistics) else None)
    found = references.load_scoring_data(model, data or past.data, statistics, past.pictures, cond)
    scorer = Scorer(found, network, ["fd"], model.device, reference_count, statistics)
    beside = home.parent / (f"tuned-{snapshot}" if snapshot else "tuned")
    which = f"The weights are those of step {snapshot:,}" if snapshot else "The weights are the run's last"
    if has_times:
        times = tuning.tune(references.conditioned(model, found), scorer, steps, n, seed)
        print(f"Times {', '.join(f'{t:.3f}' for t in times.best)}\n{times.summary()}")
        place = beside if snapshot else home
        if times.confirmed:
            model.info = replace(model.info, times=model.info.times | {str(steps): times.best})
            if snapshot:
                model.save(place)
                card.copy(home, place, which, [])
            storage.write_info(place, model.info)
            card.add_times(place, times.best, times.scores[0])
        print(
            f"Stored in {place}" if times.confirmed else "They do not win on every seed, so the model keeps its times."
        )
    if has_snapshots:
        width = tuning.tune_average(references.conditioned(model, found), kept, scorer, steps, n, seed)
        print(f"An average of width {width.best}\n{width.summary()}")
        if width.confirmed:
            tuning.averaged(model, kept, width.best).save(beside)
            card.copy(home, beside, f"{which}, averaged to a width of {width.best}", width.scores[:1])
        print(f"Stored as {beside}" if width.confirmed else "It does not win on every seed.")
