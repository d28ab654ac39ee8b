"""What differs between pipelines. A subclass is one family's adapter."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

from torch import Tensor

from scm.conditions.bundle import Bundle
from scm.errors import optional

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Family:
    """A subclass gives the three names, `call` and, if it takes prompts, `text` and `encode`."""

    config: Any  # the network's
    factor: int  # pixels along a latent's side
    clip_tokens: int  # of the first tokenizer
    asked_tokens: int | None = None
    asked_guidance: float | None = None

    pipeline: ClassVar[str]  # the name of its class in diffusers
    network: ClassVar[str]  # and of its network's
    clock: ClassVar[str]  # how the name of each module that embeds the time ends
    part: ClassVar[str] = "transformer"  # the network's name in the pipeline
    flow: ClassVar[bool] = True  # or else it has a DDPM's steps
    steps: ClassVar[int] = 4  # of a student, by default

    def call(self, net: Any, x: Tensor, time: Tensor, cond: Bundle) -> Tensor:
        """The network's output, shaped as `x`. `time` is as the scheduler has it, from 0 to about 1,000."""
        raise NotImplementedError

    def text(self) -> dict[str, Shape]:
        """The tensors of one encoded prompt."""
        return {}

    def encode(self, pipe: Any, prompts: list[str], null: bool, device: Any) -> Sequence[Tensor]:
        """Those tensors, in their order. With `null`, the ones that guidance pushes away from."""
        raise NotImplementedError

    def shape(self, size: int | None) -> Shape:
        """Of a sample, for pictures of this side, or of the pipeline's own."""
        own = self.config.sample_size
        sides = (size // self.factor,) * 2 if size else (own, own) if isinstance(own, int) else tuple(own)
        return self.config.in_channels, *sides

    @property
    def patch(self) -> int:
        """Divides the sides of a sample."""
        return self.config.get("patch_size", 1)

    @property
    def classes(self) -> int:
        return 0

    @property
    def embeds_guidance(self) -> bool:
        """Whether the scale is an input of the network, so that no second call is made."""
        return False

    @property
    def uses_cfg(self) -> bool:
        """Whether the pipeline's `guidance_scale` is classifier-free guidance, with a second network call."""
        return True

    @property
    def is_timestep_distilled(self) -> bool:
        """Whether the published network is meant for a few Euler steps."""
        return False

    @property
    def recommended_tokens(self) -> int | None:
        """The published `max_sequence_length`, where it is not the pipeline's default."""
        return None

    def prepare_network(self, network: Any) -> None:
        """Modify the stock network in place, so that it computes the same under autocast."""

    def get_scheduler_arguments(self, scheduler_config: Any, shape: Shape, steps: int) -> dict[str, Any]:
        """What the pipeline passes to the scheduler's `set_timesteps` beside `steps`, for samples of `shape`."""
        if not scheduler_config.get("use_dynamic_shifting"):
            return {}
        calculate_shift = optional("diffusers.pipelines.flux.pipeline_flux", "diffusers").calculate_shift
        token_count = math.prod(side // self.patch for side in shape[-2:])
        keys = "base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift"
        return {"mu": calculate_shift(token_count, *(scheduler_config[key] for key in keys))}

    def unsupported(self, index: dict[str, Any]) -> list[str]:
        """The keys of its `config`, or of the pipeline's `index`, that ask for what `call` does not do."""
        return []

    def keywords(self, shape: Shape) -> dict[str, Any]:
        """For the pipeline's call, so that it sees what `call` and `encode` did. Any that it lacks are left out."""
        height, width = (side * self.factor for side in shape[-2:])
        return {"height": height, "width": width, "max_sequence_length": self.tokens}

    @property
    def tokens(self) -> int:
        return self.asked_tokens or self.defaults().get("max_sequence_length", self.clip_tokens)

    @property
    def guidance(self) -> float:
        """The scale at which the pipeline is usually called."""
        return self.asked_guidance or self.defaults().get("guidance_scale", 1.0)

    @classmethod
    def stock(cls) -> Any:
        return getattr(optional("diffusers", "diffusers"), cls.pipeline)

    @classmethod
    @cache
    def defaults(cls) -> dict[str, Any]:
        """Each keyword of the pipeline's call."""
        return {name: given.default for name, given in inspect.signature(cls.stock().__call__).parameters.items()}
