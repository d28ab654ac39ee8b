"""Which of a pipeline's weights are trained, which are shared, and which stay in fp32."""

import copy
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from scm.errors import optional
from scm.pipelines.clock import embedders
from scm.runtime.hardware import DTYPES

ADAPTER = ".lora_"  # in the name of each of PEFT's weights
MAX_ROUNDING_ERROR = 0.01  # of merged half-precision weights, relative to the norm of the update


def settle(net: nn.Module, clock: str, precision: str) -> None:
    """Frozen weights take `precision`, but for those of the modules that embed the time."""
    exact = {weight for module in embedders(net, clock) for weight in module.parameters()}
    exact.add(next(net.parameters()))  # whose type diffusers gives to the features of time
    kept = set(getattr(net, "_keep_in_fp32_modules", None) or ())
    for name, weight in net.named_parameters():
        full = weight.requires_grad or weight in exact or ADAPTER in name or kept & set(name.split("."))
        weight.data = weight.data.to(torch.float32 if full else DTYPES[precision])


class UpcastMode(TorchFunctionMode):
    """Runs each operation on fp32 copies of its half-precision arguments, so no fp32 copy of a network is held."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, _cast_half_to_fp32, (args, kwargs or {}))
        return function(*args, **kwargs)


def _cast_half_to_fp32(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def add_lora(net: nn.Module, rank: int) -> nn.Module:
    """Return a copy with a trainable LoRA, on frozen weights that it shares with `net`."""
    frozen = {id(weight): weight for name, weight in net.named_parameters() if ADAPTER not in name}
    ours = copy.deepcopy(net, frozen)
    if not _adapted(ours):
        peft = optional("peft", "diffusers")
        layers = "|".join(re.escape(name) for name, layer in ours.named_modules() if _takes_adapter(layer))
        peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=layers), ours)
    for name, weight in ours.named_parameters():
        weight.requires_grad_(ADAPTER in name)
    for layer in _adapted(ours).values():
        layer.cast_input_dtype_enabled = False  # autocast would only undo it
    return ours


def _takes_adapter(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.groups == 1)


def _adapted(net: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in net.named_modules() if hasattr(layer, "lora_A")}


@torch.no_grad()
def merge_into(stock: nn.Module, trained: nn.Module, copy_weights: bool) -> None:
    """Add the LoRA of `trained`, if any, to the weights of `stock`, or to those of `trained` with `copy_weights`.

    The sum is computed in fp32. `stock` keeps a half-precision dtype only if that preserves the update.
    """
    layers = {f"{name}.weight": layer for name, layer in _adapted(trained).items()}
    sources = {name.replace(".base_layer.", "."): weight for name, weight in trained.named_parameters()}
    targets = {name: weight for name, weight in stock.named_parameters() if copy_weights or name in layers}

    def compute_weight(name: str) -> Tensor:
        weight = (sources if copy_weights else targets)[name].to("cpu", torch.float32)
        return weight + layers[name].get_delta_weight("default").cpu() if name in layers else weight

    squared_error = squared_update = 0.0
    for name, target in targets.items():
        if target.dtype != torch.float32:
            weight = compute_weight(name)
            squared_error += float((weight.to(target.dtype) - weight).square().sum())
            squared_update += float((weight - target).square().sum())
    if not squared_error <= MAX_ROUNDING_ERROR**2 * squared_update:
        stock.float()
    for name, target in targets.items():
        target.copy_(compute_weight(name))


def adapter(net: nn.Module) -> dict[str, Tensor]:
    """The LoRA's weights, under the names that diffusers loads."""
    return {name.replace(".default.", "."): x.detach() for name, x in net.named_parameters() if ADAPTER in name}
