"""Several processes, through accelerate: starting them, agreeing, and sharing out work."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torch import Tensor, distributed

from scm.errors import require
from scm.runtime.hardware import best_device

PATIENCE = timedelta(hours=6)  # for the first process to save, or for a machine that fills a cache of its own
# The environment variables through which `accelerate launch` passes on its saved configuration.
UNSUPPORTED_BACKENDS = {
    "ACCELERATE_USE_FSDP": "FSDP",
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "parallelism_config",
}
OVERRIDDEN_OPTIONS = {  # accelerate's option: its default, and the setting that replaces it
    "dynamo_backend": ("no", "compile"),
    "gradient_accumulation_steps": ("1", "micro_batch"),
}


def describe_overridden_options() -> list[str]:
    """A message for each option of accelerate's configuration that is set and has no effect on training."""
    return [
        f"accelerate's {option}={value} is ignored: scm's setting {setting}= controls this."
        for option, (default, setting) in OVERRIDDEN_OPTIONS.items()
        if (value := os.environ.get(f"ACCELERATE_{option.upper()}", default).lower()) != default
    ]


def accelerator(**options: Any) -> Any:
    """accelerate neither casts nor compiles: the trainer does both, as `precision` and `compile` say."""
    from accelerate import Accelerator, InitProcessGroupKwargs
    from accelerate.utils import parse_flag_from_env

    for variable, backend in UNSUPPORTED_BACKENDS.items():
        require(
            not parse_flag_from_env(variable),
            f"accelerate is configured for {backend} ({variable}), which scm does not support: launch with"
            " `accelerate launch --multi_gpu` or torchrun, and set shard=true to shard the model",
        )
    expected = int(os.environ.get("WORLD_SIZE", 1))
    handlers = options.pop("kwargs_handlers", [])
    # Without an explicit `cpu`, accelerate gives every CPU process rank 0.
    cpu = best_device().type == "cpu" or parse_flag_from_env("ACCELERATE_USE_CPU")
    if expected > 1:
        handlers.append(InitProcessGroupKwargs(backend="gloo" if cpu else "nccl", timeout=PATIENCE))
    threads = torch.get_num_threads()
    started = Accelerator(cpu=cpu, mixed_precision="no", dynamo_backend="no", kwargs_handlers=handlers, **options)
    torch.set_num_threads(threads)
    found = started.num_processes
    require(found == expected, f"WORLD_SIZE is {expected}, but accelerate sees {found} process(es)")
    return started


def start() -> torch.device:
    """Join the other processes, if a launcher started any, and return this one's device."""
    return accelerator().device if int(os.environ.get("WORLD_SIZE", 1)) > 1 else best_device()


def count() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def rank() -> int:
    return distributed.get_rank() if count() > 1 else 0


@cache
def hosts() -> Any:
    """A group that talks between CPUs, so that no GPU has to be waited for."""
    return distributed.new_group(backend="gloo", timeout=PATIENCE)


def gather[T](value: T) -> list[T]:
    if count() == 1:
        return [value]
    values = [value] * count()
    distributed.all_gather_object(values, value, group=hosts())
    return values


def average(tensors: Sequence[Tensor]) -> None:
    add_up(tensors, divisor=count())


def add_up(tensors: Sequence[Tensor], divisor: int = 1) -> None:
    """In place, over all processes, in one exchange. The host does not wait for a GPU."""
    if tensors and count() > 1:
        values = torch.cat([x.flatten() for x in tensors]).div_(divisor)
        distributed.all_reduce(values)
        parts = values.split([x.numel() for x in tensors])
        torch._foreach_copy_(list(tensors), [part.view(x.shape) for part, x in zip(parts, tensors)])


def broadcast(tensors: Sequence[Tensor]) -> None:
    """In place, from the first process."""
    if count() > 1:
        for x in tensors:
            values = x.contiguous()
            distributed.broadcast(values, 0)
            x.copy_(values)


def is_sharded(x: Tensor) -> bool:
    return hasattr(x, "to_local")


def whole(x: Any) -> Tensor:
    """A tensor that may be sharded, as an ordinary one."""
    return x.full_tensor() if is_sharded(x) else x


def local(x: Any) -> Tensor:
    """What this process holds of a tensor that may be sharded."""
    return x.to_local() if is_sharded(x) else x


def local_part(x: Tensor, like: Any) -> Tensor:
    """Of a tensor that every process has whole, the part that this one holds of `like`."""
    if not is_sharded(like):
        return x
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(x, like.device_mesh, like.placements, src_data_rank=None).to_local()


def put(x: Tensor, into: Tensor) -> None:
    """Copy a whole tensor into one that may be sharded. Sharding gives a scalar an axis."""
    local(into).copy_(local_part(x.expand(into.shape) if x.ndim <= into.ndim else x[0], into))


def share_out[T, R](work: Callable[[T], R], jobs: Sequence[T]) -> Iterator[R]:
    """`map(work, jobs)`, with the processes taking turns. Each gets every result, in order.

    One that is left without a job repeats the last, since a sharded network needs them all.
    """
    for first in range(0, len(jobs), count()):
        yield from gather(work(jobs[min(first + rank(), len(jobs) - 1)]))[: len(jobs) - first]


def finish() -> None:
    if count() > 1:
        gather(None)
        # A group's threads end only with its last reference. One that outlives the interpreter aborts the process.
        hosts.cache_clear()
        gc.collect()
        distributed.destroy_process_group()
