"""Networks F(x_t / sd, t, cond), and the settings that build them."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from torch import nn

from scm.conditions.guidance import Scale
from scm.errors import require, unknown
from scm.nets.dit import DiTSettings
from scm.nets.edm2 import EDM2Settings
from scm.nets.embedding import Signature
from scm.nets.mlp import MLPSettings
from scm.nets.pipeline import PipelineSettings
from scm.nets.unet import UNetSettings
from scm.runtime.settings import imported, instantiate, parse
from scm.tangent.blocks import blockwise


@dataclass(frozen=True)
class OwnSettings:
    """The user's `package.module:Class`, called with the other `net` keys."""

    name: str
    arguments: dict[str, Any]

    def fitted(self, signature: Signature) -> Self:
        takes_scale = any(isinstance(kind, Scale) for kind in signature.conditioning)
        require(not takes_scale, f"{self.name} cannot embed a guidance scale: give one fixed scale")
        return self

    def idle(self) -> dict[str, str]:
        return {}

    def build(self, signature: Signature) -> nn.Module:
        arguments = dict(self.arguments)
        recompute = False
        if "checkpointing" in arguments and not _takes(imported(self.name), "checkpointing"):
            recompute = arguments.pop("checkpointing")
            require(isinstance(recompute, bool), f"net.checkpointing must be true or false, not {recompute!r}")
        net = instantiate(self.name, arguments)
        require(isinstance(net, nn.Module), f"{self.name} is not a torch.nn.Module")
        return blockwise(net, recompute=True) if recompute else net


def _takes(cls: Any, keyword: str) -> bool:
    parameters = inspect.signature(cls).parameters.values()
    return any(parameter.name == keyword or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


NetSettings = UNetSettings | EDM2Settings | DiTSettings | MLPSettings | PipelineSettings | OwnSettings
NETS: dict[str, type[NetSettings]] = {
    "unet": UNetSettings,
    "edm2": EDM2Settings,
    "dit": DiTSettings,
    "mlp": MLPSettings,
    "pipeline": PipelineSettings,
}


def net_settings(values: Mapping[str, Any]) -> NetSettings:
    name = str(values.get("name", "unet"))
    if ":" in name:
        return OwnSettings(name, {key: value for key, value in values.items() if key != "name"})
    if name not in NETS:
        raise unknown("net.name", name, [*NETS, "package.module:Class"])
    return parse(NETS[name], values, "net.")
