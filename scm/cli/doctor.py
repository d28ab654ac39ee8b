"""`scm doctor`."""

import json
import os
from typing import Annotated, Any

from typer import Option

from scm.errors import require


def doctor(
    as_json: Annotated[bool, Option("--json", help="Print one object, with each kernel's trial too.")] = False,
    compiled: Annotated[bool, Option("--compile", help="Time compiled networks, as long runs use. Slow.")] = False,
) -> None:
    """Check this machine's fast paths, and time each shipped network."""
    from scm.runtime import hardware
    from scm.training import doctor

    require("WORLD_SIZE" not in os.environ, "scm doctor checks every card from one process: run it with no launcher")
    hardware.tune_process()
    device = hardware.best_device()

    def show(line: str) -> None:
        if not as_json:
            print(line, flush=True)

    report: dict[str, Any] = {"machine": doctor.machine(device), "checks": [], "networks": []}
    show(_machine(report["machine"]))
    for check in doctor.checks(device):
        report["checks"].append(check)
        outcome = {True: "passed", False: "FAILED", None: "not here"}[check["passed"]]
        show(f"  {outcome:<9} {check['name']}" + (f": {check['problem']}" if check["problem"] else ""))
    show(f"\nThe sCT step, {'compiled' if compiled else 'not compiled'}:")
    show(f"  {'network of':<16}{'parameters':>13}{'batch':>7}{'images/s':>11}  {'kernels chosen':<16}CUDA graph")
    for row in doctor.networks(device, compiled):
        report["networks"].append(row)
        show(_network(row))
    report["kernels"] = doctor.verdicts()
    faulty = [verdict for verdict in report["kernels"] if verdict["faults"]]
    for verdict in faulty:
        show(f"A tiling of the {verdict['kernel']} kernel failed at {verdict['shape']}: {verdict['faults'][0]}")
    if as_json:
        print(json.dumps(report, indent=2))
    failed = [check["name"] for check in report["checks"] if check["passed"] is False]
    require(not failed, f"this check failed: {'; '.join(failed)}")


def _machine(found: dict[str, Any]) -> str:
    cards = f"{found['gpus']} x {found['device']} (sm_{found['capability']})" if found["gpus"] else found["device"]
    versions = ", ".join(f"{name} {found[name] or 'missing'}" for name in ("scm", "python", "torch", "triton"))
    return f"{cards}, {found['memory_gib']} GiB, {found['threads']} threads, {found['precision']}\n{versions}\n"


def _network(row: dict[str, Any]) -> str:
    if row["problem"]:
        return f"  {row['recipe']:<16}not timed: {row['problem']}"
    kernels = f"{row['kernels_chosen']} of {row['kernel_shapes']} shapes" if row["kernel_shapes"] else "none"
    graph = f"{'yes' if row['cuda_graph'] else 'no'}: {row['cuda_graph_reason']}"
    figures = f"{row['parameters']:>13,}{row['batch']:>7}{row['images_per_s']:>11,.1f}"
    return f"  {row['recipe']:<16}{figures}  {kernels:<16}{graph}"
