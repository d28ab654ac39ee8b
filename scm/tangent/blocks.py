"""Compiling, recomputing and sharding, applied from outside to each block of a network, ours or anyone's.

Dual tensors survive none of the three. So at a block's edge, each becomes a pair: two plain tensors.
"""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from scm.errors import require
from scm.tangent import compiling, tracing
from scm.tangent.forward_mode import on_pairs, suspended
from scm.tangent.gradient_guard import guard_tangents
from scm.tangent.modules import PairBlock
from scm.tangent.pair import as_duals, as_pairs
from scm.tangent.recompute import recomputed


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """Those that a network lists as `blocks`, or else the members of its `ModuleList`s that hold other layers."""
    listed = getattr(module, "blocks", None)
    if isinstance(listed, list | tuple | nn.ModuleList | nn.Sequential):
        return list(listed)
    found = []
    for child in module.children():
        inner = blocks_of(child)
        # diffusers marks so a stage of several blocks.
        is_stage = isinstance(child, nn.ModuleList) or (inner and hasattr(child, "gradient_checkpointing"))
        is_block = isinstance(module, nn.ModuleList) and not is_stage and any(True for _ in child.children())
        found += [child] if is_block and not hasattr(child, "blocks") else inner
    return found


def blockwise[M: nn.Module](module: M, *, compile: bool = False, recompute: bool = False, shard: bool = False) -> M:
    """Change how each block of `module` runs, in place. Its results and the names of its weights stay as they are.

    compile     each block, with its tangent, once it has matched the plain block at that shape
    recompute   a block's value in the backward pass, in place of storing its activations
    shard       each block's weights over the processes, by FSDP2, and the rest as one more group. Give the objective.
    """
    blocks = blocks_of(module)
    require(blocks, f"{type(module).__name__} has no blocks: list them in its attribute `blocks`")
    if shard:
        for parameter in module.parameters():  # FSDP takes neither scalars nor channels-last memory
            parameter.data = torch.atleast_1d(parameter.data).contiguous()
    # diffusers' DiT calls its first block's `norm1.emb` from outside the block, where only the root group is gathered.
    root_block = next((block for block in blocks if getattr(block, "norm_type", None) == "ada_norm_zero"), None)
    for block in blocks:
        edge = Edge.of(block)
        edge.compile |= compile
        edge.recompute |= recompute
        if shard and block is not root_block:
            edge.shard()
    if shard:
        from torch.distributed.fsdp import fully_shard

        fully_shard(module)
    return module


def recomputes(net: nn.Module) -> bool:
    return any(isinstance(block.forward, Edge) and block.forward.recompute for block in blocks_of(net))


@contextmanager
def compiled(net: nn.Module) -> Iterator[None]:
    """With the blocks compiled for the time being."""
    edges = [edge for edge in map(Edge.of, blocks_of(net)) if not edge.compile]
    for edge in edges:
        edge.compile = True
    try:
        yield
    finally:
        for edge in edges:
            edge.compile = False


class Edge:
    """Stands in for one block's `forward`."""

    def __init__(self, block: nn.Module) -> None:
        self.block = block
        self.kind = repr(block)
        self.compile = self.recompute = self.sharded = False

    @classmethod
    def of(cls, block: nn.Module) -> "Edge":
        edge = vars(block).get("forward") or cls(block)
        require(isinstance(edge, cls), f"something has already replaced the forward of {type(block).__name__}")
        block.forward = edge
        return edge

    def shard(self) -> None:
        """FSDP works in hooks, so pairs are made before its first and undone after its last."""
        from torch.distributed.fsdp import fully_shard

        fully_shard(self.block)
        self.sharded = True
        if isinstance(self.block, PairBlock):  # our networks change no output in place
            warnings.filterwarnings("ignore", f"FSDP2-wrapped module .{type(self.block).__name__}. returned a view")
        else:
            self.block.register_forward_pre_hook(_enter, prepend=True, with_kwargs=True)
            self.block.register_forward_hook(_leave)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        compiles = self.compile and compiling.may_compile()
        recomputes = self.recompute and torch.is_grad_enabled()
        block = self.block
        if not (compiles or recomputes or self.sharded):
            return type(block).forward(block, *args, **kwargs)
        if isinstance(block, PairBlock):
            as_built = block.is_as_built()
            run = self._compiled if compiles and as_built else partial(type(block).forward, block)
            return recomputed(run, args, block.parameters(), random=not as_built) if recomputes else run(*args)
        with suspended():
            run = self._traced if compiles else self._on_pairs
            pairs = as_pairs((args, kwargs))
            result = recomputed(run, pairs, block.parameters(), random=True) if recomputes else run(*pairs)
        return result if self.sharded else as_duals(guard_tangents(result, (args, kwargs)))

    def _compiled(self, *args: Any) -> Any:
        with _compiler_on():
            return compiling.call(self.block, self.kind, *args)

    def _traced(self, args: Any, kwargs: Any) -> Any:
        with _compiler_on():
            return tracing.call(self.block, self._on_pairs, args, kwargs)

    def _on_pairs(self, args: Any, kwargs: Any) -> Any:
        kind = type(self.block)
        return on_pairs(lambda args, kwargs: kind.forward(self.block, *args, **kwargs), (args, kwargs), kind.__name__)


def _compiler_on() -> Any:
    """Forward mode turns it off, for all code that is compiled with no regard to tangents."""
    is_off = "torch._dynamo" in sys.modules and torch.autograd.forward_ad._current_level >= 0
    return torch.compiler.set_stance("default") if is_off else nullcontext()


def _enter(block: nn.Module, args: Any, kwargs: Any) -> Any:
    return as_pairs((args, kwargs))


def _leave(block: nn.Module, args: Any, result: Any) -> Any:
    return as_duals(guard_tangents(result))
