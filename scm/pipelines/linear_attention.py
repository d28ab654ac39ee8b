"""SANA's linear attention, with its sums over tokens in fp32 under autocast too. In fp16 they overflow."""

from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from scm.runtime.hardware import autocast


class LinearAttentionProcessor:
    """Replaces diffusers' `SanaLinearAttnProcessor2_0`, whose casts to fp32 autocast would undo."""

    def __call__(self, attention: Any, x: Tensor, encoder_hidden_states: None, attention_mask: None) -> Tensor:
        q, k, v = attention.to_q(x), attention.to_k(x), attention.to_v(x)
        if attention.norm_q is not None:
            q, k = attention.norm_q(q), attention.norm_k(k)
        q, k, v = (rearrange(y.float(), "n l (h d) -> n h d l", h=attention.heads) for y in (q, k, v))
        with autocast("fp32", x.device):
            sums = torch.cat([v, torch.ones_like(v[:, :, :1])], dim=2) @ k.relu().mT @ q.relu()
        weighted_values, weight_sums = sums[:, :, :-1], sums[:, :, -1:]
        y = attention.to_out[0](rearrange(weighted_values / (weight_sums + 1e-15), "n h d l -> n l (h d)").to(x.dtype))
        limit = torch.finfo(torch.float16).max
        return y.clamp(-limit, limit) if y.dtype == torch.float16 else y
