"""What the two U-Nets share: the shape of their levels, and the way through them."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from einops import rearrange
from torch import nn

from scm.errors import require
from scm.nets.embedding import Signature, TimeSettings
from scm.runtime.settings import Auto, setting
from scm.tangent.blocks import blockwise
from scm.tangent.dropout import draw
from scm.tangent.merge import Merge
from scm.tangent.modules import PairBlock, PairNet
from scm.tangent.pair import Pair

Resample = Literal["down", "up", None]
Result = tuple[Merge, Pair | None]  # of a block: its output and, if it is tapped, its input


@dataclass(frozen=True)
class LevelSettings(TimeSettings):
    width: int = setting(128, "base channels", least=2)
    multipliers: Auto | tuple[float, ...] = setting(
        (2, 2, 2), "each level's channels over `width`; `auto` adds levels down to 8 pixels", above=0
    )
    blocks: int = setting(4, "residual blocks a level", least=1)
    attention: tuple[int, ...] = setting((16,), "the sides that have attention, beside the middle")
    head_width: int | None = setting(None, "channels of an attention head; null is one head", least=1)
    patch: Auto | int = setting(1, "fold squares of this side into channels; `auto` aims at 64 pixels", least=1)
    conditioning: Literal["double", "adagn", "add"] = setting(
        "double", "adaptive double normalisation, plain AdaGN, or an added vector"
    )
    dropout: float = setting(
        0.0, "before each block's second convolution", least=0, below=1, in_weights=False, inherited="off unless set"
    )
    checkpointing: bool = setting(
        False, "recompute each block in the backward pass, to save memory", free=True, in_weights=False
    )

    def fitted(self, signature: Signature) -> Self:
        """With `auto` values chosen for this data, which must fit the network."""
        require(len(signature.shape) == 3, f"net.name={self.name} needs images; for vectors use net.name=mlp")
        channels, height, width = signature.shape

        def divides(n: int) -> bool:
            return height % n == 0 and width % n == 0

        patch = self.patch
        multipliers = self.multipliers
        if isinstance(patch, str):
            roomy = [n for n in (2, 4, 8) if divides(n) and height // n >= 64 and channels * n**2 <= self.width]
            patch = max(roomy, default=1)
        narrow = f"net.width={self.width} cannot carry the noise of the {channels * patch**2} values of a patch"
        require(patch == 1 or channels * patch**2 <= self.width, f"{narrow}: raise it, or lower net.patch")
        if isinstance(multipliers, str):
            halvings = [n for n in range(1, 6) if divides(patch << n) and height // patch >> n >= 6]
            multipliers = (1.0, 2.0, 2.0, 4.0, 4.0, 4.0)[: len(halvings) + 1]
        require(multipliers, "net.multipliers must name at least one level")
        unit = patch << len(multipliers) - 1
        require(divides(unit), f"this network needs sides that {unit} divides, not {height}x{width}: set data.size")
        return replace(self, patch=patch, multipliers=multipliers)

    def build(self, signature: Signature) -> nn.Module:
        net = self.fitted(signature).network(signature)
        return blockwise(net, recompute=True) if self.checkpointing else net

    def network(self, signature: Signature) -> nn.Module:
        raise NotImplementedError

    def levels(self, signature: Signature) -> list[tuple[int, bool]]:
        """Each level's channels, and whether it has attention."""
        side = signature.shape[1] // int(self.patch)
        channels = [max(1, round(self.width * float(multiplier))) for multiplier in self.multipliers]
        return [(count, side >> level in self.attention) for level, count in enumerate(channels)]

    def heads(self, channels: int) -> int:
        return head_count(channels, self.head_width or channels)


def head_count(channels: int, head_width: int) -> int:
    """As many as `head_width` gives, or the next fewer that divide the channels."""
    return max(n for n in range(1, max(1, channels // head_width) + 1) if channels % n == 0)


class LevelNet(PairNet):
    """An `encoder`, a `middle` and a `decoder` of blocks, each called as `block(merge, emb, dropout, tapped)`.

    A block leaves its last sum to the next one, whose norm does it on the way. So a skip connection cannot take a
    block's output. It taps the next block, which then returns its settled input too.
    """

    encoder: nn.ModuleList
    middle: nn.ModuleList
    decoder: nn.ModuleList
    patch: int

    @property
    def blocks(self) -> list[nn.Module]:
        return [block for block in (*self.encoder, *self.middle, *self.decoder) if isinstance(block, PairBlock)]

    def beside(self, h: Merge, skip: Pair) -> Merge:
        return h.beside(skip)

    def through_levels(self, h: Merge, emb: Pair) -> Merge:
        def run(block: Any, h: Merge, tapped: bool = False) -> Result:
            # Drawn outside the block, so that compiling or recomputing it cannot change the mask.
            x = h.x.value
            dropout = draw(len(x), block.dropout, x.device) if block.training and block.dropout else None
            return block(h, emb, dropout, tapped)

        skips: list[Any] = []
        for block in (*self.encoder, self.middle[0]):
            h, skip = run(block, h, tapped=True)
            skips.append(skip)
        h, _ = run(self.middle[1], h)
        for block in self.decoder:
            h, _ = run(block, h if block.resample else self.beside(h, skips.pop()))
        return h


def to_patches(x: Pair, patch: int, dtype: torch.dtype) -> Pair:
    """Fold patches into channels, in channels-last memory."""
    pattern = "n c (h p) (w q) -> n h w (c p q)"
    return x.map(lambda x: rearrange(x.to(dtype), pattern, p=patch, q=patch).contiguous().permute(0, 3, 1, 2))


def from_patches(x: Pair, patch: int) -> Pair:
    return x.map(lambda x: rearrange(x, "n (c p q) h w -> n c (h p) (w q)", p=patch, q=patch).contiguous())


def split_heads(qkv: Pair, heads: int) -> Pair:
    """N x pixels x 3 x heads x width, as a view of a channels-last tensor."""
    return qkv.map(lambda x: x.flatten(2).mT.unflatten(2, (3, heads, -1)))


def merge_heads(y: Pair, height: int) -> Pair:
    return y.map(lambda y: y.transpose(1, 2).flatten(2).contiguous().unflatten(1, (height, -1)).permute(0, 3, 1, 2))
