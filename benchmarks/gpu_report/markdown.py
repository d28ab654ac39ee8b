"""The report as Markdown, and its place in a page."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.gpu_report.workers import Measurement, Result
from scm.runtime.files import write_text

START_MARKER = "<!-- start of the section that `make gpu-report` writes -->"
END_MARKER = "<!-- end of the section that `make gpu-report` writes -->"
MACHINE = "machine"
KERNEL_TESTS = "kernel test"
STEP = "CIFAR-10 sCT step"
TRANSFORMER = "DiT of width 1,024 and 12 blocks, 4,096 tokens"
ATTENTION = "attention at 4,096 tokens, forward and backward"
SAMPLING = "one sample of 2 steps"
THROUGHPUT_COLUMNS = "batch", "ms", "images/s", "time per image, over the first row's", "cold start, s"
COLUMNS = {
    KERNEL_TESTS: ("result",),
    STEP: THROUGHPUT_COLUMNS,
    TRANSFORMER: THROUGHPUT_COLUMNS,
    ATTENTION: ("with the tangent, ms", "PyTorch without a tangent, ms", "ratio"),
    SAMPLING: ("default, ms", "`compile=True`, ms", "cold start of `compile=True`, s"),
}
Results = Sequence[tuple[Measurement, Result]]


def render_report(results: Results) -> str:
    parts = [_describe_machine(result) for measurement, result in results if measurement.section == MACHINE]
    for section, columns in COLUMNS.items():
        if rows := [(measurement.name, result) for measurement, result in results if measurement.section == section]:
            parts.append(_render_table((section, *columns), _format_rows(section, rows)))
    for measurement, result in results:
        if profile := result.get("profile"):
            total = sum(profile.values())
            cells = ((kind, _format_milliseconds(time), f"{time / total:.0%}") for kind, time in profile.items())
            parts.append(
                _render_table((f"kernels of the {measurement.section}, {measurement.name}", "ms", "share"), cells)
            )
    return "\n\n".join(parts)


def write_section(path: Path, text: str) -> None:
    """Replace what lies between the markers. A page without them gets the section at its end."""
    before, _, rest = (path.read_text(encoding="utf-8") if path.exists() else "").partition(START_MARKER)
    after = rest.partition(END_MARKER)[2] or "\n"
    write_text(path, f"{before}{START_MARKER}\n\n{text}\n\n{END_MARKER}{after}")


def _describe_machine(result: Result) -> str:
    if "error" in result:
        return f"The machine could not be described: {result['error']}"
    text = "{device}, torch {torch}, Triton {triton}, {precision}.".format(**result)
    if not result["has_gpu"]:
        return f"{text} There is no GPU, so all sizes are tiny, and the timings show only that the command works."
    return f"{text} A large matrix product runs at {result['product_tflops']:.0f} TFLOP/s."


def _format_rows(section: str, rows: list[tuple[str, Result]]) -> Iterator[Sequence[str]]:
    _, first = rows[0]
    for name, result in rows:
        if "error" in result:
            yield name, f"failed: {result['error']}".replace("|", "\\|")
        elif section == KERNEL_TESTS:
            yield name, "passed"
        else:
            yield name, *_format_timing(section, result, first)


def _format_timing(section: str, result: Result, first: Result) -> Sequence[str]:
    seconds, item_count = result["seconds"], result["item_count"]
    milliseconds, cold_start = _format_milliseconds(seconds), f"{result['preparation_seconds']:.0f}"
    if section == ATTENTION:
        return (
            milliseconds,
            _format_milliseconds(result["library_seconds"]),
            f"{seconds / result['library_seconds']:.2f}",
        )
    if section == SAMPLING:
        return _format_milliseconds(result["eager_seconds"]), milliseconds, cold_start
    ratio = "" if "error" in first else f"{seconds / item_count / (first['seconds'] / first['item_count']):.2f}"
    return str(item_count), milliseconds, f"{item_count / seconds:,.1f}", ratio, cold_start


def _format_milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.{2 if seconds < 0.01 else 1}f}"


def _render_table(header: Sequence[str], rows: Iterator[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
