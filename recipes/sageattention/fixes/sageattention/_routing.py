"""Which calls `sageattn` hands to torch's own attention: those that need it, and those where it is faster.

Added by wheelkiln's recipe. Nothing here is timed at run time, so a seed gives the same picture in each run.
"""

from __future__ import annotations

import os
import sys
from typing import Any

import torch

from ._cuda import Run, copied, has_aligned_rows

# With SAGEATTENTION_ROUTING=0, the kernels take every call that they can.
ENABLED = os.environ.get("SAGEATTENTION_ROUTING", "").strip().lower() not in ("0", "false", "no", "off")

# SM -> head size, to which smaller heads are padded -> the fewest queries and keys from which the kernels are
# faster. The kernel test measures a row for any GPU. torch for Windows has a slower SDPA, for which nothing
# has been measured.
FASTER_FROM: dict[int, dict[int, int]] = {90: {64: 4608, 128: 3072}} if sys.platform == "linux" else {}
# In a whole call. With fewer, the time goes to launches and to the last, half-empty wave of blocks.
FEWEST_SCORES = 2**28

# Not looked up in torch.nn.functional, where programs put `sageattn` itself.
_sdpa = torch._C._nn.scaled_dot_product_attention


def sdpa_is_faster(sm: int, q: torch.Tensor, k: torch.Tensor, by_head: bool) -> bool:
    if sm not in FASTER_FROM:
        return False
    queries, keys = q.shape, k.shape[2 if by_head else 1]
    fewest = FASTER_FROM[sm][64 if queries[3] <= 64 else 128]
    if keys < fewest or queries[2 if by_head else 1] < fewest:
        return True
    return queries[0] * queries[1] * queries[2] * keys < FEWEST_SCORES


def for_the_like(q: Any, k: Any, v: Any, by_head: bool, is_causal: bool, scale: Any) -> Run | None:
    """As `_cuda.for_the_like`, for a call that SDPA can take as it is."""
    heads = 1 if by_head else 2
    if not q.dim() == k.dim() == v.dim() == 4 or q.size(heads) != k.size(heads):
        return None

    def route_alike(q: Any, k: Any, v: Any) -> Any:
        if (q.storage_offset() | k.storage_offset() | v.storage_offset()) % 8:
            return None
        return routed_to_sdpa(q, k, v, by_head, is_causal, scale, None)

    return route_alike if all(map(has_aligned_rows, (q, k, v))) else None


def routed_to_sdpa(
    q: Any, k: Any, v: Any, by_head: bool, is_causal: bool, scale: Any, options: dict[str, Any] | None
) -> Any:
    """`wheelkiln watch` counts the calls of this function. `options` is None for a plain call."""
    if not by_head:
        q, k, v = q.transpose(-3, -2), k.transpose(-3, -2), v.transpose(-3, -2)
    if options is not None:
        output = _guarded_sdpa(q, k, v, is_causal, scale, options)
    else:
        output = _sdpa(q, k, v, None, 0.0, is_causal, scale=scale)
    return output if by_head else output.transpose(-3, -2).contiguous()  # as callers expect of Sage


def _guarded_sdpa(q: Any, k: Any, v: Any, is_causal: bool, scale: Any, options: dict[str, Any]) -> Any:
    if q.dim() > 3 and (heads := q.shape[-3]) > k.shape[-3] > 0 and heads % k.size(-3) == 0:
        # Not all of SDPA's kernels take grouped heads, and its last resort needs memory for every score.
        k, v = (x.repeat_interleave(heads // x.size(-3), -3) for x in (k, v))
    mask, blind = options.get("attn_mask"), None
    if mask is not None and mask.dtype == torch.bool:
        # SDPA may write a hidden score as fp16's lowest, which a large key outweighs.
        blind = ~mask.any(-1, keepdim=True)
        mask = q.new_zeros(mask.shape).masked_fill_(~(mask | blind), -torch.inf)
    elif mask is not None and mask.is_floating_point():
        mask, _ = bias_as(q.dtype, mask)
    # SDPA's kernels fault on a view whose rows do not start on 16 bytes.
    if not (has_aligned_rows(q) and has_aligned_rows(k) and has_aligned_rows(v)):
        q, k, v = (x if has_aligned_rows(x) else copied(x) for x in (q, k, v))
    output = _sdpa(q, k, v, mask, options.get("dropout_p") or 0.0, is_causal, scale=scale)
    return output if blind is None else output.masked_fill(blind, 0)


def bias_as(dtype: torch.dtype, bias: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """An additive mask in a type that would round large values, and what was taken from each row for that."""
    if bias.dtype == dtype or not bias.numel():
        return bias.to(dtype), None
    shift = bias.detach().amax(-1, keepdim=True).nan_to_num(0, 0, 0)
    return (bias.float() - shift).to(dtype), shift
