"""python -m benchmarks.gpu_report [--simulated] [--output FILE] [--json FILE] [--timeout SECONDS] [--only PATTERN]"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from benchmarks.gpu_report import markdown
from benchmarks.gpu_report.markdown import ATTENTION, KERNEL_TESTS, MACHINE, SAMPLING, STEP, TRANSFORMER
from benchmarks.gpu_report.workers import Measurement, run_measurements

PERFORMANCE_PAGE = Path(__file__).parents[2] / "docs/performance.md"


def _make_row(section: str, name: str, function: str, **arguments: Any) -> Measurement:
    return Measurement(section, name, f"benchmarks.gpu_report.measurements:{function}", arguments)


MEASUREMENTS = [
    _make_row(MACHINE, "", "describe_machine"),
    _make_row(KERNEL_TESTS, "norm", "run_kernel_test", part="norms"),
    _make_row(KERNEL_TESTS, "attention", "run_kernel_test", part="attentions"),
    _make_row(KERNEL_TESTS, "masked and causal attention", "run_kernel_test", part="masks"),
    _make_row(KERNEL_TESTS, "attention with offset keys", "run_kernel_test", part="check_offset_keys"),
    _make_row(KERNEL_TESTS, "whole networks, eager and compiled", "run_kernel_test", part="networks"),
    _make_row(STEP, "scm", "time_step", batch_size=512, profile=True),
    _make_row(STEP, "scm, `compile=false`", "time_step", batch_size=512, compile=False),
    _make_row(STEP, "baseline, NCHW", "time_baseline_step", batch_size=256, channels_last=False),
    _make_row(STEP, "baseline, channels-last", "time_baseline_step", batch_size=256, channels_last=True),
    _make_row(STEP, "baseline, compiled", "time_baseline_step", batch_size=256, channels_last=True, compiled=True),
    _make_row(TRANSFORMER, "sCT, compiled", "time_transformer", case="sct", compiled=True),
    _make_row(TRANSFORMER, "sCT, eager", "time_transformer", case="sct"),
    _make_row(TRANSFORMER, "diffusion loss, compiled", "time_transformer", case="its plain step", compiled=True),
    _make_row(TRANSFORMER, "baseline sCT", "time_transformer", case="a forward pass and torch.func.jvp"),
    _make_row(ATTENTION, "head width 64", "time_attention", head_width=64),
    _make_row(ATTENTION, "head width 128", "time_attention", head_width=128),
    _make_row(SAMPLING, "the demo's U-Net", "time_sampling", size="demo"),
    _make_row(SAMPLING, "the CIFAR-10 U-Net", "time_sampling", size="cifar10"),
]


def main() -> int:
    """Returns the exit code: 1 if any measurement failed."""
    parser = argparse.ArgumentParser(description="Test the kernels and time scm on this GPU, with empty caches.")
    parser.add_argument("--simulated", action="store_true", help="run on the tests' simulated CUDA device")
    parser.add_argument("--output", type=Path, help="the page to update; with a GPU, docs/performance.md by default")
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"), help="where to write every figure")
    parser.add_argument("--timeout", type=float, default=570, help="seconds, after which the remaining rows fail")
    parser.add_argument("--only", default="", help="a regular expression that selects rows by 'section: name'")
    options = parser.parse_args()
    selected = [row for row in MEASUREMENTS[1:] if re.search(options.only, f"{row.section}: {row.name}")]
    results = []
    for measurement, result in run_measurements([MEASUREMENTS[0], *selected], options.timeout, options.simulated):
        results.append((measurement, result))
        print(f"{measurement.section}: {measurement.name}: {result.get('error', 'done')}", flush=True)
        rows = [{"section": row.section, "name": row.name} | values for row, values in results]
        options.json.write_text(json.dumps(rows, indent=2) + "\n")
        is_full_report = results[0][1].get("has_gpu") and not options.only
        if page := options.output or (PERFORMANCE_PAGE if is_full_report else None):
            markdown.write_section(page, markdown.render_report(results))
    print(f"\n{markdown.render_report(results)}")
    return int(any("error" in result for _, result in results))
