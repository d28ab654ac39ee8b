"""An adapter for one more family of pipelines: python examples/pixart.py PIPELINE DATA"""

import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor

import scm
from scm.pipelines.families import FAMILIES
from scm.pipelines.family import Family


class PixArtSigma(Family):
    pipeline = "PixArtSigmaPipeline"
    network = "PixArtTransformer2DModel"
    clock = "adaln_single"
    flow = False

    def call(self, net: Any, x: Tensor, time: Tensor, cond: dict[str, Tensor]) -> Tensor:
        sizes = {"resolution": None, "aspect_ratio": None}
        return net(x, cond["text"], time, sizes, encoder_attention_mask=cond["mask"]).sample

    def text(self) -> dict[str, tuple[int, ...]]:
        return {"text": (self.tokens, self.config.caption_channels), "mask": (self.tokens,)}

    def encode(self, pipe: Any, prompts: list[str], null: bool, device: Any) -> Sequence[Tensor]:
        found = pipe.encode_prompt(prompts, null, device=device, max_sequence_length=self.tokens)
        return found[2:] if null else found[:2]

    def keywords(self, shape: tuple[int, ...]) -> dict[str, Any]:
        return super().keywords(shape) | {"use_resolution_binning": False, "clean_caption": False}


FAMILIES[PixArtSigma.pipeline] = PixArtSigma

if __name__ == "__main__":
    scm.train("distill", {"init_from": sys.argv[1], "data.source": sys.argv[2], "lora.rank": 16})
