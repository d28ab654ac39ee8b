"""Compares the scores of a run with the FIDs that the paper of its recipe reports, where the protocol is the same."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from scm.config import recipes
from scm.config.published import BENCHMARKS, Benchmark, PublishedResults, read_published_results
from scm.config.schema import Config, facts, to_config
from scm.evaluation.examining import students_guidance
from scm.models import standing
from scm.models.info import Info
from scm.models.standing import Score
from scm.runtime.settings import plain
from scm.training.folder import RunFolder

SAMPLE_COUNT = 50_000
SAMPLERS = "consistency", "dpm"
# A run that starts from an EDM snapshot keeps the snapshot's values of these, at the size of the paper's network.
CONDITIONING_KEYS = "conditioning", "embedding", "fourier_scale", "c_noise", "label_layer"


def add_published_fid(scores: Sequence[Score], run: RunFolder, info: Info) -> list[Score]:
    """Add the key `published`, if the run's recipe has such results. Its `fid` is None if it has `mismatches`."""
    record = standing.record(run.path) if run.is_run() else {}
    results = read_published_results(record["recipe"]) if "recipe" in record else None
    if not results:
        return list(scores)
    recipe = to_config(recipes.read(record["recipe"]))
    run_mismatch = _find_run_mismatch(results, recipe, record, run.settings(), info)
    note = results.note
    if not run_mismatch:
        differences = _compare_networks(results, recipe, info)
        run_mismatch = next((text for key, text in differences.items() if key not in CONDITIONING_KEYS), None)
        if differences:
            note = f"{note or ''} In this run, {'; '.join(differences.values())}.".lstrip()
    annotated = []
    for score in scores:
        protocol = score["protocol"]
        mismatches = [run_mismatch] if run_mismatch else [*_find_protocol_mismatches(results, record, protocol, info)]
        fid = None if mismatches else results.fid[str(info.net["width"])][results.steps.index(score["steps"])]
        published = {"fid": fid, "source": results.source, "note": note, "mismatches": mismatches}
        annotated.append(score | {"published": published})
    return annotated


def _find_run_mismatch(
    results: PublishedResults, recipe: Config, record: dict[str, Any], settings: dict[str, Any], info: Info
) -> str | None:
    """The data and objective must be the recipe's. Length and optimizer settings may differ."""
    benchmark = BENCHMARKS[results.benchmark]
    actual_data = settings["data.size"], settings["data.channels"] or 3, settings["data.labels"], bool(info.form.vae)
    expected_data = recipe.data.size, 3, recipe.data.labels, bool(recipe.data.vae)
    if actual_data != expected_data or not _is_trained_on(benchmark, record):
        return f"the run's data is not known to be {benchmark.title}, as the recipe reads it"
    if settings["objective.name"] != recipe.objective.name:
        return f"objective.name is {settings['objective.name']}, not {recipe.objective.name}"
    return None


def _compare_networks(results: PublishedResults, recipe: Config, info: Info) -> dict[str, str]:
    """A description for each `net` key that shapes the weights and differs from the recipe's."""
    differences = {}
    for key, expected in plain(recipe.net.fitted(info.signature)).items():
        actual = plain(info.net.get(key, expected))
        is_published_width = key == "width" and str(actual) in results.fid
        if actual != expected and facts(f"net.{key}").in_weights and not is_published_width:
            differences[key] = f"net.{key} is {actual}, not {expected}"
    return differences


def _is_trained_on(benchmark: Benchmark, record: dict[str, Any]) -> bool:
    """A copy of CIFAR-10 as image files may be re-encoded, so only its original formats count."""
    if benchmark.source_names:
        return Path(record["data"]).name in benchmark.source_names
    return record.get("sample_count") == benchmark.image_count


def _find_protocol_mismatches(
    results: PublishedResults, record: dict[str, Any], protocol: dict[str, Any], info: Info
) -> Iterator[str]:
    benchmark = BENCHMARKS[results.benchmark]
    if protocol["features"] != "inception":
        yield "the features are not the standard Inception network's"
    if protocol["samples"] != SAMPLE_COUNT:
        yield f"it has {protocol['samples']:,} samples, not {SAMPLE_COUNT:,}"
    is_training_set = (protocol["data"], protocol["references"]) == (record.get("sample_digest"), benchmark.image_count)
    is_published_file = protocol["references"] is None and protocol.get("statistics") in benchmark.statistics_files
    if not is_training_set and not is_published_file:
        file_name = benchmark.statistics_files[0]
        yield f"the reference is not known to be all {benchmark.image_count:,} training images, or {file_name}"
    if protocol["sampler"] not in SAMPLERS:
        yield f"the solver is {protocol['sampler']}"
    if protocol["steps"] not in results.steps:
        yield f"steps is {protocol['steps']}, not {' or '.join(map(str, results.steps))}"
        return
    scales = results.guidance.get(str(info.net["width"]))
    expected = scales[results.steps.index(protocol["steps"])] if scales else 1
    if (actual := students_guidance(info, protocol["guidance"])) != expected:
        yield f"guidance is {actual:g}, not {expected:g}"
