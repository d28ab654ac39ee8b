"""One training step, and all the state that it changes."""

import math
import warnings
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from scm.config.schema import Config
from scm.data.feed import Feed
from scm.errors import UserError, require
from scm.models.model import Model
from scm.nets import OwnSettings, PipelineSettings
from scm.nets.dit import DiT
from scm.nets.pipeline import PipelineNet
from scm.nets.unit_layers import UnitRows
from scm.optimizing import roles
from scm.optimizing.averages import SECOND_EVERY, Average, twin
from scm.optimizing.optimizer import Optimizer
from scm.optimizing.profiles import Profile
from scm.runtime import processes
from scm.runtime.hardware import autocast, true_fp32
from scm.runtime.randomness import Draws, seeded
from scm.tangent import blocks, kernels, probing, proof
from scm.tangent.modules import PairNet
from scm.training import checkpoints, rehearsal, sharding
from scm.training.checkpoints import Checkpoint
from scm.training.frozen import Frozen
from scm.training.planning.cost import make_objective
from scm.training.planning.plan import Plan
from scm.training.replay import Replay
from scm.training.tally import Tally

FIRST_LOSS_SCALE = 2.0**12  # for fp16, whose small gradients would round to zero
STEPS_TO_DOUBLE = 1000  # that scale
TURNS_WITHIN = 100  # steps, in which a phase must come again to keep its graphs
REFERENCE_VALUES = 2**19  # at most, in all references together; the larger they are, the less those gain
FORERUNNERS = {"counts": "count", "second": "ema"}  # from which state starts that an earlier checkpoint lacks


class Trainer:
    def __init__(self, plan: Plan, accelerator: Any) -> None:
        config = self.config = plan.config
        self.accelerator = accelerator
        self.device = accelerator.device
        self.sharded = config.sharded
        placed = partial(sharding.placed, device=self.device, shard=self.sharded)
        teacher = self.teacher = plan.models.get("teacher")
        with seeded(torch.device("cpu"), config.seed, "weights"):
            net = _starting_network(plan, torch.device("cpu") if self.sharded else self.device)
            self.objective = make_objective(config, plan.info, net, teacher).train()
        self.averaged = Model(placed(twin(net).eval().requires_grad_(False)), plan.info, plan.vae)
        self.averaged.examples = plan.data.prompts or plan.data.conds
        second = placed(twin(net).requires_grad_(False)) if config.ema.keeps_snapshots(config.steps) else None
        placed(self.objective)
        if teacher:
            placed(teacher.net)
        if self.sharded:  # a proof takes as many passes as a process's own samples need
            proof.trust(net)
        self.average = Average(self.averaged.net, net)
        self.second = None if second is None else Average(second, net)
        self.frozen = Frozen(net)
        if config.compile:
            _compile(self.objective, teacher)
        self.optimizer = Optimizer(self.objective, config.optimizer, parts=self.objective.rates(0))
        self.constraints = _constraints(self.objective)
        self.feed = Feed(plan.data, config.seed, config.data.flip, self.device)
        references = min(config.objective.references, REFERENCE_VALUES // math.prod(plan.info.form.shape))
        if references and not self.averaged.examples:  # few would have a sample's own caption or cond
            self.objective.references = partial(self.feed.references, references)
        self.tally = Tally(self.device)
        self.loss_scale = torch.full((), FIRST_LOSS_SCALE, device=self.device)
        self.spoiled = torch.zeros((), device=self.device)  # NaN if this step's loss or a tangent is not finite
        self.slices = _micro_batches(config)
        self.micro_batch = max(rows.stop - rows.start for rows in self.slices)
        self.activation_bytes = plan.cost.sample_bytes * self.micro_batch
        self.decisions: dict[Hashable, rehearsal.Decision] = {}  # for each phase that is prepared
        self.decision = rehearsal.Decision(None, "no step has run")
        self.wrapped: nn.Module = self.objective  # by DDP, once that is needed

    def step(self, step: int) -> None:
        """Step number `step`, from 0. Once it is prepared, nothing in it waits for the device."""
        self.prepare(step)
        replay = self.decision.replay
        with self._memory_advice():
            self.gather_gradients(step, replay)
        if replay:  # else DDP has done it
            processes.average(self.optimizer.gradients)
        if self.config.precision == "fp16":
            processes.average([self.spoiled])
        processes.add_up(self.objective.pooled())
        self.update(step, replay)
        if self.second and (done := step + 1) % SECOND_EVERY == 0:
            kept = (1 - SECOND_EVERY / done) ** (self.config.ema.second_exponent + 1)
            self.second.update(self.spoiled.new_full((), 1 - kept))

    def gather_gradients(self, step: int, replay: Replay | None) -> None:
        self.optimizer.zero_grad()
        self.spoiled.zero_()
        accumulate = replay.accumulate if replay else self._accumulate
        for draws in self._parts(step):
            syncs = draws.rows is self.slices[-1] or self.wrapped is self.objective
            dropout = seeded(self.device, self.config.seed, step, "dropout", draws.first)
            with dropout, nullcontext() if syncs else self.accelerator.no_sync(self.wrapped):
                accumulate(draws)

    def update(self, step: int, replay: Replay | None) -> None:
        update = replay.update if replay else self._update
        update(Draws(self.config.seed, step, self.config.batch))

    def _accumulate(self, draws: Draws) -> None:
        """Add one micro-batch's gradient."""
        config = self.config
        share = draws.count / config.batch
        x0, cond = self.feed(draws)
        with self._fast_paths():
            with autocast(config.precision, self.device):
                loss, t, size = self.wrapped(x0, cond, draws=draws)
            # This is NaN if the loss or a tangent is not finite. It spoils the gradient, which reaches every
            # process, so that all of them skip the step.
            poison = 0 * (loss.detach() + size.sum())
            scale = self.loss_scale if config.precision == "fp16" else 1
            loss.backward(poison + share * processes.count() * scale)
        self.spoiled += poison
        self.tally.add(loss.detach() * share, t, size)

    def _update(self, draws: Draws) -> None:
        """Move the weights and their average, unless the gradient is not finite."""
        config = self.config
        if config.precision == "fp16":
            torch._foreach_div_(self.optimizer.gradients, self.loss_scale)
        norm = self.optimizer.measure_and_clip()
        skip = (~norm.isfinite()).float()
        taken = 1 - skip
        if config.precision == "fp16":  # the scale is at fault only if the backward pass alone overflowed
            change = torch.where(skip > 0, 0.5, 2 ** (1 / STEPS_TO_DOUBLE))
            self.loss_scale.mul_(torch.where(self.spoiled.isnan(), 1, change)).clamp_(2**-8, 2**24)
        self.optimizer.step(self._rates(draws, skip), skip)
        for constrain in self.constraints:
            constrain()
        self.objective.after_update(draws, taken)
        fresh = draws.given(lambda now: 1 - config.ema.decay(now.step + 1, config.batch), skip)
        self.average.update(taken * fresh)
        self.tally.close_step(norm, skip)

    def rate(self, step: int) -> float:
        return float(self.config.lr) * self.config.optimizer.rate(step, self.config.steps)

    def _rates(self, draws: Draws, like: Tensor) -> dict[str, Tensor]:
        """For each part of the objective that has a rate of its own, unless it rests, and under "" for all others."""

        def of(part: str) -> Tensor:
            return draws.given(lambda now: self.rate(now.step) * self.objective.rates(now.step).get(part, 1), like)

        return {part: of(part) for part, share in ({"": 1.0} | self.objective.rates(draws.step)).items() if share}

    def _parts(self, step: int) -> list[Draws]:
        return [Draws(self.config.seed, step, self.config.batch, rows) for rows in self.slices]

    def prepare(self, step: int) -> None:
        """Choose the fast paths for the objective's phase at `step`, unless that is done."""
        phase = self.objective.phase(step)
        if phase in self.decisions:
            self.decision = self.decisions[phase]
            return
        rehearses = not self.decisions or bool(self.decision.replay)
        coming = set(map(self.objective.phase, range(step, step + TURNS_WITHIN)))
        for past in self.decisions.keys() - coming:
            self.decisions.pop(past).replay = None  # its memory is needed
        with self._memory_advice():
            self.warm_up_shapes(step)
            if rehearses:
                self.decision = rehearsal.decide(self, step)
        self.decisions[phase] = self.decision
        if self.decision.replay:  # as DDP does, for a network that draws its weights from elsewhere than torch
            processes.broadcast(self.optimizer.weights)
        elif processes.count() > 1 and self.wrapped is self.objective and not self.sharded:
            # DDP wraps the module whose forward computes the whole loss, or it would miss the weighting.
            with warnings.catch_warnings():  # accelerate passes that argument, and cannot pass its successor
                warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
                self.wrapped = self.accelerator.prepare_model(self.objective, device_placement=False)

    def warm_up_shapes(self, step: int) -> None:
        """Kernels and compiled blocks are tried when they first run. In this pass they find the memory empty."""
        if not self.config.compile and not (self.config.kernels and kernels.serve(self.spoiled)):
            return
        forgetting = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: self.spoiled)
        recomputes = blocks.recomputes(self.objective.net)  # so the backward pass has shapes of its own
        with probing.restored(list(self.objective.buffers())), seeded(self.device, "trial"), self._fast_paths():
            for draws in {draws.count: draws for draws in self._parts(step)}.values():
                with nullcontext() if recomputes else forgetting, autocast(self.config.precision, self.device):
                    loss = self.objective(*self.feed(draws), draws=draws).loss
                if recomputes:
                    loss.backward()

    def record(self, step: int) -> Replay:
        return Replay(self._accumulate, self._update, self._parts(step), self.device)

    @contextmanager
    def _fast_paths(self) -> Iterator[None]:
        with kernels.allowed(self.config.kernels), true_fp32(self.config.precision == "fp32"):
            yield

    @contextmanager
    def _memory_advice(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
                raise
            held = self.micro_batch
            advice = f"give the same command with micro_batch={held // 2}" if held > 1 else "set net.checkpointing=true"
            raise UserError(f"out of memory with {held} samples at once: {advice}") from error

    def model(self) -> Model:
        """The averaged model, as it stands."""
        for ours, current in zip(self.averaged.net.buffers(), self.objective.net.buffers()):
            ours.copy_(current)
        if self.sharded:
            # FSDP keeps the outer weights whole after a pass, and would not see that their parts have changed.
            self.averaged.net.reshard()  # type: ignore[operator]
            for name, weight in self.frozen.weights.items():  # which a sharded twin does not share
                self.averaged.net.get_parameter(name).detach().copy_(weight)
        return self.averaged

    def averages(self, done: int) -> dict[Profile, dict[str, Tensor]]:
        """Those of a snapshot, after `done` steps."""
        assert self.second
        ema = self.config.ema
        second = Profile(done - done % SECOND_EVERY, ema.second_exponent)
        return {Profile(done, ema.exponent): self.average.weights, second: self.second.weights}

    def live(self) -> list[Tensor]:
        """All that a step changes, but for the gradients."""
        frozen = {parameter for parameter in self.objective.net.parameters() if not parameter.requires_grad}
        weights = [parameter.detach() for parameter in self.objective.parameters() if parameter not in frozen]
        optimizer = *self.optimizer.means.values(), *self.optimizer.squares.values(), self.optimizer.counts
        small = self.loss_scale, self.spoiled, *vars(self.tally).values()
        return [*weights, *self.objective.buffers(), *self.average.weights.values(), *optimizer, *small]

    def state(self, omitted: Iterable[str] = ()) -> dict[str, Tensor]:
        """Views of all that a resume needs, but for the `omitted` frozen weights."""
        left_out = {self.frozen.weights[name] for name in omitted if name in self.frozen.weights}
        weights = self.objective.state_dict(keep_vars=True).items()
        state = {f"weights/{name}": tensor.detach() for name, tensor in weights if tensor not in left_out}
        state |= {f"ema/net.{name}": weight for name, weight in self.average.weights.items()}
        if self.second:
            state |= {f"second/net.{name}": weight for name, weight in self.second.weights.items()}
        return state | self.optimizer.state() | {"loss_scale": self.loss_scale, "skips": self.tally.skips}

    def restore(self, saved: Checkpoint, models: Iterable[Path]) -> None:
        """One of `models` may hold the frozen weights that the checkpoint omits."""
        stored = saved.tensors.keys()
        state = self.state(omitted=saved.frozen)
        begun = {}  # from another part of the state
        for name in state.keys() - stored:
            group, slash, rest = name.partition("/")
            source = FORERUNNERS.get(group, group) + slash + rest
            require(source in stored, f"the checkpoint lacks {name}: has the network or the objective been changed?")
            begun[source] = state.pop(name)
        for views in filter(None, (state, begun)):
            checkpoints.fill(views, saved.tensors)
        self.frozen.recover(saved.frozen, models)
        self.optimizer.adopt()


def accelerator_for(config: Config, **options: Any) -> Any:
    from accelerate import DistributedDataParallelKwargs

    partial = config.runs_users_code or config.in_place or config.objective.takes_turns
    ddp = DistributedDataParallelKwargs(broadcast_buffers=False, find_unused_parameters=partial)
    return processes.accelerator(kwargs_handlers=[ddp], **options)


def _starting_network(plan: Plan, device: torch.device) -> nn.Module:
    config = plan.config
    if isinstance(config.net, PipelineSettings):
        return _pipelines_network(plan, config.net, device)
    net = config.net.build(plan.info.signature)
    if start := plan.models.get("init_from"):  # an input for guidance or a second time may be new, or gone
        weights = net.state_dict()
        net.load_state_dict(weights | {name: x for name, x in start.net.state_dict().items() if name in weights})
    if isinstance(config.net, OwnSettings):
        proof.trust(net)  # the plan has checked its twin
        if config.optimizer.name == "muon":
            roles.declare(net, *plan.info.signature.blank(2, torch.device("cpu")))
        for parameter in net.parameters():
            if parameter.requires_grad:  # in half precision, small updates would round away
                parameter.data = parameter.data.float()
    return net.to(device)


def _pipelines_network(plan: Plan, settings: PipelineSettings, device: torch.device) -> nn.Module:
    """On a resume too, it shares its frozen weights with the teacher, if that is where it began."""
    start = plan.models.get("init_from") or (None if plan.config.teacher else plan.models.get("teacher"))
    net = settings.build(plan.info.signature, start and start.net).to(device)  # type: ignore[arg-type]
    if plan.config.optimizer.name == "muon":
        roles.declare(net, *plan.info.signature.blank(1, device))
    return net


def _compile(objective: nn.Module, teacher: Model | None) -> None:
    """A teacher from elsewhere is left alone, as `compile=auto` leaves a user's network."""
    known = PairNet | DiT | PipelineNet
    modules = [objective, teacher.net] if teacher and isinstance(teacher.net, known) else [objective]
    for module in modules:
        if blocks.blocks_of(module):
            blocks.blockwise(module, compile=True)


def _constraints(module: nn.Module) -> list[Any]:
    """Of the trained layers that restrict their own weights, as EDM2's do."""
    return [layer.constrain for layer in module.modules() if isinstance(layer, UnitRows) and layer.weight.requires_grad]


def _micro_batches(config: Config) -> list[slice]:
    """This process's rows of the batch, in the fewest equal parts."""
    first = config.batch * processes.rank() // processes.count()
    last = config.batch * (processes.rank() + 1) // processes.count()
    parts = math.ceil((last - first) / int(config.micro_batch))
    return [slice(a, b) for a, b in pairwise(first + (last - first) * i // parts for i in range(parts + 1))]
