"""The bytes that a step's two passes move between their convolutions and products, counted with no GPU.

The step runs on the tests' simulated H100, not compiled, with each kernel in its first tiling. Every operation reads
each input and writes each output once, and nothing is ever found in a cache: a kernel that walks over its input twice
counts it twice.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks.steps import trainer

PRODUCTS = {"convolution", "convolution_backward", "mm", "addmm", "bmm", "baddbmm"}
NO_TRAFFIC = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
NO_TRAFFIC |= {"is_same_size", "_has_same_storage_numel"}
WRITE_ONLY = {"copy_", "zero_", "fill_", "zeros_like", "ones_like", "full_like", "new_zeros", "new_full"}
DIT = {"net.name": "dit", "net.size": "B", "net.patch": 2, "net.dropout": 0, "batch": 256}
CASES = {"cifar10-sct, batch 512": ("cifar10", {"batch": 512}), "images, batch 64": ("64px", {"batch": 64})}
CASES["DiT-B at 256 tokens, batch 256"] = "cifar10", DIT


def size(*trees: Any) -> int:
    """A broadcast dimension is read once."""
    tensors = [x for x in tree_leaves(trees) if isinstance(x, Tensor)]
    return sum(
        x.element_size() * torch.Size(n for n, step in zip(x.shape, x.stride()) if step).numel() for x in tensors
    )


def of_step(name: str, **overrides: Any) -> Counter[str]:
    """Bytes by operation. Those of attention, which is a product, are under `attention`."""
    from tests.simulation import simulated_cuda

    moved: Counter[str] = Counter()

    def operation(func: Any, args: Any, kwargs: Any, out: Any) -> None:
        name = func.overloadpacket.__name__
        if "attention" in name or (name == "stack" and out.ndim == 5):  # which packs the gradients of q, k and v
            moved["attention"] += size(args, out)
        elif name == "index":
            moved[name] += 2 * size(out)
        elif name == "avg_pool2d_backward":  # which takes only the shape of the pooled tensor
            moved[name] += size(args[0], out)
        elif name not in PRODUCTS | NO_TRAFFIC:
            moved[name] += size(args[1:] if name in WRITE_ONLY else args, out)

    def launch(kernel: Any, grid: Any, args: Any, options: dict[str, Any]) -> None:
        if kernel.__module__.endswith("attention"):
            moved["attention"] += size([getattr(argument, "base", argument) for argument in args])  # of descriptors
        else:
            moved[f"norm {kernel.__name__}"] += _norm_bytes(dict(zip(kernel.arg_names, args)), options)

    with simulated_cuda(values=False) as gpu:
        made = trainer(name, gpu.device, compile=False, cuda_graph=False, **overrides)
        made.step(0)
        gpu.watch, gpu.on_launch = operation, launch
        made.gather_gradients(1, None)
    return moved


def _norm_bytes(args: dict[str, Any], options: dict[str, Any]) -> int:
    """The two walks of `triton_norm.py` may be one launch or two, and the second reads again unless it has one tile."""
    if "G" in args:
        first = again = ["G", "X"]
        last = ["GMerged", "GOther", "GX", "GSkip"]
    else:
        first = ["X", "Branch", "Skip", "DX", "DBranch", "DSkip", "Merged", "DMerged"]
        again = ["X", "DX"] if args["Merged"] is None else ["Merged", "DMerged"]
        last = ["Y", "DY"]
    names = [name for name in args if name not in first + last]
    if options["SUM"]:
        names += first
    if options["WRITE"]:
        names += last if options["SUM"] and not options["LOOP"] else last + again
    return size([args[name] for name in names])


def rows() -> list[dict[str, Any]]:
    found = []
    for title, (name, overrides) in CASES.items():
        moved = of_step(name, **overrides)
        attention = moved.pop("attention", 0)
        parts = {operation: count / 1e9 for operation, count in moved.most_common(8)}
        row = {"gigabytes": moved.total() / 1e9, "attention_gigabytes": attention / 1e9, "largest": parts}
        found.append({"group": "traffic", "name": title, **row})
    return found
