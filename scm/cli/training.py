"""`scm train` and `scm ablate`."""

import re
from typing import Annotated, Any

from typer import Argument, Option


def train(
    words: Annotated[
        list[str] | None,
        Argument(
            metavar="[RECIPE|RUN] [KEY=VALUE]...", help="A YAML file, a built-in name or a run; `demo` if left out."
        ),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the settings and a step's cost, and stop.")] = False,
) -> None:
    """Train a recipe. The same command again resumes it, and so does giving the run's folder."""
    from scm.config import recipes
    from scm.runtime import hardware, processes
    from scm.training import loop, pacing

    words = words or []
    if not words or re.match(r"[^/=]*=", words[0]):  # a path may hold an =, but a key holds no /
        words = ["demo", *words]
    recipe, *assignments = words
    overrides = recipes.from_arguments(assignments)
    hardware.tune_process()
    if dry_run:
        return _describe(pacing.sized_dry_plan(recipe, overrides, hardware.best_device()))
    loop.train(recipe, overrides)
    processes.finish()


def _describe(plan: Any) -> None:
    from scm.runtime.notation import to_yaml
    from scm.runtime.settings import plain

    if plan.first:
        _describe(plan.first)
        print("---")
    config = plan.config
    cost = plan.cost
    print(to_yaml(plain(config)), end="")
    if len(plan.data):
        print("\n".join(f"# {line}" for line in plan.data.description()))
    if config.minutes:
        print("# steps: set from minutes when the run starts, by timing it")
    print(f"# parameters: {cost.parameters:,}")
    print(f"# memory: about {cost.memory(config.micro_batch) / 2**30:.2f} GiB at micro_batch={config.micro_batch},")
    print(f"#   of which {cost.fixed_bytes / 2**30:.2f} GiB fixed and {cost.sample_bytes / 2**20:.1f} MiB a sample")
    if config.shard or cost.fixed_bytes > 2**34:
        parts = [f"{cost.sharded(count).memory(1) / 2**30:.1f} GiB on each of {count}" for count in (8, 64)]
        print(f"# sharded, at micro_batch=1: {', or '.join(parts)}")
    print(f"# arithmetic: {cost.flops / 1e9:,.3f} GFLOP a sample, {cost.flops * config.batch / 1e12:,.3f} TFLOP a step")


def ablate(
    study: Annotated[str, Argument(help="A YAML file or a built-in name.")],
    overrides: Annotated[
        list[str] | None,
        Argument(metavar="[KEY=VALUE]...", help="`out`, `seeds`, `recipe`, or a setting for every variant."),
    ] = None,
) -> None:
    """Run a study. It trains each variant with each seed, and writes a report."""
    from scm.config import recipes
    from scm.runtime import hardware
    from scm.studies import runner
    from scm.studies import study as studies

    hardware.tune_process()
    print(runner.run(studies.read(study, recipes.from_arguments(overrides or []))))
