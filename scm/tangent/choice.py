"""Which serves at each shape: a Triton kernel in one of its tilings, or its PyTorch twin. The card decides."""

import hashlib
import json
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from scm.errors import DeviceLost, unmasked
from scm.runtime.console import say
from scm.runtime.files import cache_folder, digest, write_text
from scm.runtime.hardware import card_of
from scm.tangent import probing, trial
from scm.tangent.pair import Pair

verdicts: dict[Any, trial.Verdict] = {}  # of this process, by kernel and arguments


def run(
    name: str, tilings: Callable[..., Any], launch: Callable[..., Any], twin: Callable[..., Any], *args: Any
) -> list[Pair]:
    """`launch(tiling, *args)` with the best of `tilings(card, *args)`, or else `twin(*args)`."""
    case = name, probing.signature(args)
    if torch.compiler.is_compiling():
        tiling = _known(case)
    else:
        if case not in verdicts:
            verdicts[case] = _verdict(case, tilings, launch, twin, args)
        tiling = verdicts[case].tiling
    return twin(*args) if tiling is None else launch(list(tiling), *args)


@torch.compiler.assume_constant_result
def _known(case: Any) -> tuple[int, ...] | None:
    """Nothing can be tried while the compiler traces, so a block runs once before that."""
    verdict = verdicts.get(case)
    return None if verdict is None or verdict.tiling is None else tuple(verdict.tiling)


def _verdict(case: Any, tilings: Any, launch: Any, twin: Any, args: Any) -> trial.Verdict:
    name, _ = case
    first = probing.tensors(args)[0]
    card = card_of(first.device)
    path = cache_folder("kernels") / digest(card, _versions()) / f"{name}-{digest(case)}.json"
    if path.exists():
        return trial.Verdict(**json.loads(path.read_text(encoding="utf-8")))
    _announce()
    candidates = {tiling: partial(launch, list(tiling)) for tiling in tilings(card, *args)}
    try:
        with unmasked(trial.Fatal):
            verdict = trial.judge(name, candidates, twin, args)
    except trial.Fatal as fatal:
        write_text(path, json.dumps(vars(fatal.verdict)))
        lost = f"the {name} kernel stopped the GPU at {fatal.verdict.shape} ({fatal.verdict.faults[-1]})"
        raise DeviceLost(f"{lost}; the same command again goes on without it there") from fatal
    write_text(path, json.dumps(vars(verdict)))
    if verdict.faults and verdict.tiling is None:
        say(f"The {name} kernel failed at {verdict.shape} ({verdict.faults[0]}); PyTorch's own serves there.")
    return verdict


@cache
def _announce() -> None:
    say("Trying the kernels on this card. The results are kept for later runs.")


@cache
def _versions() -> tuple[Any, ...]:
    import triton

    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return str(torch.__version__), triton.__version__, hashlib.sha256(source).hexdigest()
