"""Steps that leave no trace, which decide whether a run replays its step as CUDA graphs."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from scm.errors import brief
from scm.runtime import processes
from scm.runtime.console import say
from scm.runtime.hardware import release_memory, timed, usable_memory
from scm.tangent import probing
from scm.training.replay import Replay

if TYPE_CHECKING:
    from scm.training.step import Trainer

FEWEST_STEPS = 200  # that repay the rehearsal
LONGEST_LAUNCH = 0.5  # seconds; a micro-batch that takes longer is not waiting for the host
LEAST_GAIN = 1.03
SAMPLED = 2**12  # values of each tensor that are compared
GRADIENT_TOLERANCE = 0.01  # a GPU's sums differ in their order from call to call
UPDATE_TOLERANCE = 0.001


@dataclass
class Decision:
    replay: Replay | None
    reason: str


def decide(trainer: "Trainer", step: int) -> Decision:
    """Every process comes to the same decision."""
    decision = Decision(None, obstacle) if (obstacle := _obstacle(trainer, step)) else None
    if reason := next(filter(None, processes.gather(decision and decision.reason)), None):
        return Decision(None, reason)
    with probing.restored(trainer.live()):
        exchange = timed(lambda: processes.average(trainer.optimizer.gradients), trainer.device, 3).seconds
        try:
            decision = _rehearse(trainer, step, exchange)
        except Exception as error:  # whatever a driver raises, lack of memory included
            decision = Decision(None, f"it failed its check ({brief(error)})")
    refusal = next(filter(None, processes.gather(None if decision.replay else decision.reason)), None)
    if refusal and "failed" in refusal:
        say(f"The step is not replayed as a CUDA graph, since {refusal}.")
    decision = Decision(None, refusal) if refusal else decision
    release_memory()
    return decision


def _obstacle(trainer: "Trainer", step: int) -> str | None:
    config = trainer.config
    if trainer.device.type != "cuda":
        return "there is no CUDA device"
    if trainer.sharded:
        return "the run is sharded"
    if config.cuda_graph != "auto":
        return None if config.cuda_graph else "cuda_graph=false"
    if config.runs_users_code:
        return "a user's own network or objective may vary in ways that a few steps do not show"
    if config.steps - step < FEWEST_STEPS:
        return "the run is too short"
    copies = 3 * sum(x.nbytes for x in trainer.live())
    if 2 * trainer.activation_bytes + copies > usable_memory(trainer.device):
        return "the memory does not hold it beside an ordinary step"
    return None


def _rehearse(trainer: "Trainer", step: int, exchange: float) -> Decision:
    """`exchange` is the time to average the gradients, which DDP hides behind an ordinary step."""
    device = trainer.device
    forced = trainer.config.cuda_graph is True

    def seconds(replay: Replay | None) -> float:
        def whole() -> None:
            trainer.gather_gradients(step, replay)
            trainer.update(step, replay)

        whole()
        return timed(whole, device, 3).seconds

    ordinary = seconds(None)
    if ordinary > LONGEST_LAUNCH * len(trainer.slices) and not forced:
        return Decision(None, "the device is the slower part")
    replay = trainer.record(step)
    if problem := _mismatch(trainer, replay, _spread_steps(trainer, step)):
        return Decision(None, f"it failed its check ({problem})")
    gain = ordinary / (seconds(replay) + exchange)
    return Decision(replay if forced or gain > LEAST_GAIN else None, f"a replay is {gain:.2f} times as fast")


def _spread_steps(trainer: "Trainer", step: int) -> list[int]:
    """Steps far apart that the same graphs serve, so that a frozen number shows."""
    phase = trainer.objective.phase
    ladder = [step + 2**power for power in range(40) if step + 2**power < trainer.config.steps]
    served = [step, *(later for later in (*ladder, trainer.config.steps - 1) if phase(later) == phase(step))]
    return [served[0], served[len(served) // 2], served[-1]]


def _mismatch(trainer: "Trainer", replay: Replay, steps: list[int]) -> str | None:
    """Both updates start from the same gradients, since an optimiser would magnify the rounding in them."""
    live = trainer.live()
    gradients = trainer.optimizer.gradients
    with probing.without_zeros(trainer.objective), probing.restored(live) as start:
        for step in steps:
            sums = []
            changes = []
            for way in (None, replay):
                probing.put(live, start)
                trainer.gather_gradients(step, way)
                sums.append([_sampled(gradients), _sampled([trainer.tally.loss])])
            common = [gradient.clone() for gradient in gradients]
            for way in (None, replay):
                probing.put([*live, *gradients], [*start, *common])
                trainer.update(step, way)
                changes.append([_sampled([now]) - _sampled([then]) for now, then in zip(live, start)])
            if problem := probing.fault(sums[1], sums[0], GRADIENT_TOLERANCE):
                return f"in the gradient of step {step + 1}, {problem}"
            if problem := probing.fault(changes[1], changes[0], UPDATE_TOLERANCE):
                return f"in the update of step {step + 1}, {problem}"
    return None


def _sampled(tensors: list[Tensor]) -> Tensor:
    parts = [x.detach().flatten()[:: 1 + x.numel() // SAMPLED].float() for x in tensors]
    return torch.cat(parts).nan_to_num(0, 0, 0)
