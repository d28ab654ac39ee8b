"""Taking the random numbers out of a traced graph, to be drawn before it runs.

A dropout mask is filled in the order of its memory, and the compiler chooses that order anew. Drawn outside, in the
order that the trace saw, it is the mask of the plain block.
"""

from typing import Any

import torch
from torch import Tensor, fx

aten = torch.ops.aten


def _dropout(x: Tensor, rate: float, train: bool | None) -> Any:
    """A GPU draws the mask and applies it in one operation. This is the same draw, on its own."""
    if not x.is_cuda or train is False:
        return NotImplemented
    _, kept = aten._fused_dropout(torch.empty_like(x), 1 - rate)
    return x * kept * (1 / (1 - rate)), kept.bool()


DECOMPOSITIONS: Any = {aten.native_dropout.default: _dropout}  # for the trace


def take_draws(traced: fx.GraphModule) -> fx.GraphModule:
    """Make the draws the last inputs of `traced`, and return the function that gives them."""
    graph = traced.graph
    for node in graph.find_nodes(op="call_function", target=aten.empty_like.default):
        blank = node.meta["val"]
        node.target = aten.empty_strided.default
        node.args = list(blank.shape), list(blank.stride())
        node.kwargs = {"dtype": blank.dtype, "device": blank.device}

    draws = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}  # of the nodes that depend on no input
    drawn: list[fx.Node] = []  # those of them that are random
    for node in graph.nodes:
        if node.op == "call_function" and all(given in copies for given in node.all_input_nodes):
            copies[node] = draws.node_copy(node, copies.__getitem__)
            is_draw = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            if is_draw or any(given in drawn for given in node.all_input_nodes):
                drawn.append(node)

    used = [node for node in drawn if any(user not in copies for user in node.users)]
    draws.output([copies[node] for node in used])
    draws.eliminate_dead_code()
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for node in used:
            node.replace_all_uses_with(graph.placeholder(f"{node.name}_drawn"))
    for node in reversed(drawn):
        graph.erase_node(node)
    graph.eliminate_dead_code()
    traced.recompile()
    return fx.GraphModule(traced, draws)
