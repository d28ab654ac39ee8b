"""`make gpu-report`: its scheduling, its page, and every measurement on the CPU and on the simulated device."""

import json
import os
import time
from pathlib import Path

import pytest
from helpers import ROOT, finish, start

from benchmarks.gpu_report import command, markdown
from benchmarks.gpu_report.workers import Measurement, run_measurements


def record_phases(path, name, other):
    """Its preparation ends only once the other's has begun, so it would time out if they ran in sequence."""
    Path(path, name).touch()
    while not Path(path, other).exists():
        time.sleep(0.01)
    yield None
    with Path(path, "log").open("a") as log:
        log.write(f"{name}\n")
    yield {"name": name}


def raise_error():
    raise RuntimeError("no driver")
    yield


def exit_process():
    yield None
    os._exit(1)


def make_measurement(function, **arguments):
    return Measurement("", "", f"{__name__}:{function.__name__}", arguments)


def test_measurements_prepare_in_parallel_and_are_timed_in_order(tmp_path):
    measurements = [
        make_measurement(record_phases, path=tmp_path, name=name, other=other) for name, other in ("ab", "ba")
    ]
    logs = [(tmp_path / "log").read_text() for _ in run_measurements(measurements, timeout=300)]
    assert logs == ["a\n", "a\nb\n"]


def test_a_failed_measurement_does_not_end_the_report():
    results = run_measurements([make_measurement(raise_error), make_measurement(exit_process)], timeout=300)
    errors = [result["error"] for _, result in results]
    assert errors == ["RuntimeError: no driver", "the process exited without a result"]


def test_a_measurement_that_never_finishes_times_out(tmp_path):
    ((_, result),) = run_measurements(
        [make_measurement(record_phases, path=tmp_path, name="a", other="b")], timeout=0.5
    )
    assert result == {"error": "timed out"}


def test_writing_the_section_keeps_the_rest_of_the_page(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"before\n{markdown.START_MARKER}\nold\n{markdown.END_MARKER}\nafter\n")
    markdown.write_section(page, "new")
    assert page.read_text() == f"before\n{markdown.START_MARKER}\n\nnew\n\n{markdown.END_MARKER}\nafter\n"


def test_the_ratio_of_two_rows_is_per_image():
    def make_row(name, seconds, item_count):
        result = {"seconds": seconds, "item_count": item_count, "preparation_seconds": 7}
        return Measurement(markdown.STEP, name, ""), result

    report = markdown.render_report([make_row("ours", 0.2, 512), make_row("baseline", 0.5, 256)])
    assert report.splitlines()[-1] == "| baseline | 256 | 500.0 | 512.0 | 5.00 | 7 |"


def run_report(*arguments):
    finish(start("-m", "benchmarks.gpu_report", "--output", "page.md", "--timeout", 1400, *arguments))
    return json.loads(Path("benchmark.json").read_text())


@pytest.mark.cpu
def test_the_report_writes_its_page_on_the_simulated_device():
    _, attention = run_report("--simulated", "--only", "head width 64")
    assert f"| {attention['seconds'] / attention['library_seconds']:.2f} |" in Path("page.md").read_text()


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize("arguments", [(), ("--simulated", "--only", "^(?!kernel test)")], ids=["cpu", "simulated"])
def test_every_measurement_runs_and_the_published_page_stays(arguments):
    expected = (ROOT / "docs/performance.md").read_text()
    timed_rows = [row for row in run_report(*arguments) if "seconds" in row]
    untimed_sections = markdown.MACHINE, markdown.KERNEL_TESTS
    assert len(timed_rows) == sum(row.section not in untimed_sections for row in command.MEASUREMENTS)
    assert (ROOT / "docs/performance.md").read_text() == expected
