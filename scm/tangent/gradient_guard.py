"""Raises on a backward pass through a tangent that was computed without an autograd graph."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

from scm.errors import UserError
from scm.tangent.forward_mode import is_redirected
from scm.tangent.pair import Pair, is_pair


class _NonDifferentiableTangent(torch.autograd.Function):
    """Links `tangent` into the graph of `dependencies`, so that a gradient with respect to any of them gets here."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tangent: Tensor, *dependencies: Tensor) -> Tensor:
        return tangent.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise UserError(
            "the forward-mode tangent of a built-in network, or of a block under scm.blockwise, is not differentiable:"
            " detach it before it enters the loss, or differentiate a finite difference of two forward passes"
        )


def guard_tangents(outputs: Any, inputs: Any = ()) -> Any:
    """Guard each pair in `outputs`, which were computed from the dual tensors in `inputs`.

    Nothing changes under `on_pairs`, which detaches the tangents that it returns.
    """
    if forward_ad._current_level < 0 or not torch.is_grad_enabled() or is_redirected():
        return outputs
    tensors = [x for x in pytree.tree_leaves(inputs) if isinstance(x, Tensor) and x.is_floating_point()]
    input_tangents = [tangent for x in tensors if (tangent := forward_ad.unpack_dual(x).tangent) is not None]

    def guard_pair(pair: Pair) -> Pair:
        if pair.tangent is None:
            return pair
        return Pair(pair.value, _NonDifferentiableTangent.apply(pair.tangent, pair.value, *input_tangents))

    return pytree.tree_map_only(Pair, guard_pair, outputs, is_leaf=is_pair)
