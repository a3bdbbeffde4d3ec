"""Added by wheelkiln: gives the FP4 kernel only the calls that it computes right, and torch the others."""

import functools
import warnings

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

TILE = 128
WRAPS_AT = 2**31  # elements of one tensor: the kernels' offsets are 32-bit
SPLIT_FROM = 2**29  # which also keeps the float32 correction to the scores under 2 GiB


def without_block_means(q):
    """Q less the mean of each block of its tokens, and those means."""
    blocks = q.unflatten(2, (-1, TILE))
    means = blocks.mean(3)
    return (blocks - means.unsqueeze(3)).flatten(2, 3), means


def guard(attend):
    @functools.wraps(attend)
    def guarded(q, k, v, attn_mask=None, is_causal=False, per_block_mean=True, **options):
        _refuse_the_unclear(q, k, v, is_causal, options)
        scale = options.get("sm_scale") if options.get("scale") is None else options["scale"]
        dropout = options.get("dropout_p", 0.0)
        if k.size(1) != q.size(1):
            k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
        if lacks := _lacking(q, k, v, attn_mask, is_causal, scale, dropout, per_block_mean):
            warnings.warn(
                f"SageAttention 3 has no kernel for {lacks}, so torch's attention runs.", stacklevel=2
            )
            return sdpa(q, k, v, attn_mask, dropout, is_causal, scale=scale)
        # Q and K are copied on the way. The quantiser reads V in vectors.
        return in_parts(q, k, v.clone() if v.storage_offset() % 8 else v, per_block_mean)

    def in_parts(q, k, v, per_block_mean):
        heads = q.size(0) * q.size(1)
        if heads == 1 or heads * _elements_of_a_head(q, k, per_block_mean) < SPLIT_FROM:
            return attend(q, k, v, per_block_mean=per_block_mean)
        axis = 0 if q.size(0) > 1 else 1
        halves = zip(*(x.chunk(2, axis) for x in (q, k, v)))
        return torch.cat([in_parts(*half, per_block_mean) for half in halves], axis)

    return guarded


def _refuse_the_unclear(q, k, v, is_causal, options):
    if options.get("tensor_layout", "HND") != "HND" or options.get("return_lse"):
        raise ValueError(
            "sageattn3_blackwell has neither tensor_layout='NHD' nor return_lse. sageattn has both."
        )
    shapes = [tuple(x.shape) for x in (q, k, v)]
    if (
        any(len(shape) != 4 for shape in shapes)
        or shapes[1][:3] != shapes[2][:3]
        or (q.size(0), q.size(3)) != (k.size(0), k.size(3))
        or q.size(1) % max(k.size(1), 1)
    ):
        raise ValueError(f"Q, K and V must be (batch, heads, tokens, head size) and agree, not {shapes}.")
    if not (q.dtype == k.dtype == v.dtype and q.device == k.device == v.device):
        raise ValueError("Q, K and V must have one type and be on one device.")
    if is_causal and q.size(2) != k.size(2):
        raise ValueError(
            "With unequal lengths, upstream and torch align a causal mask at opposite ends. Pass attn_mask."
        )


def _lacking(q, k, v, attn_mask, is_causal, scale, dropout, per_block_mean):
    size = q.size(3)
    cases = {
        "a mask": attn_mask is not None,
        "causal attention": is_causal,
        "dropout": dropout,
        "another scale": scale is not None and abs(scale * size**0.5 - 1) > 1e-6,
        "head sizes other than 64 and 128": size not in (64, 128) or v.size(3) != size,
        "types other than fp16 and bf16": q.dtype not in (torch.float16, torch.bfloat16),
        "gradients": torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)),
        "empty tensors": not (q.numel() and k.numel()),
        "so many tokens": _elements_of_a_head(q, k, per_block_mean) >= WRAPS_AT,
    }
    return next((case for case, holds in cases.items() if holds), None)


def _elements_of_a_head(q, k, per_block_mean):
    """In the largest of the padded inputs and the correction to the scores."""
    query_tiles, key_tiles = (-(-x.size(2) // TILE) for x in (q, k))
    correction = (query_tiles if per_block_mean else 1) * key_tiles
    return TILE * max(correction, query_tiles * q.size(3), key_tiles * q.size(3))
