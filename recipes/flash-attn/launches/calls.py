"""Calls the forward launchers in every way that picks another kernel, on tensors that have no memory."""

import itertools

import flash_attn_2_cuda as kernels
import torch

BATCH, HEADS, KEYS = 3, 16, 131_072
MASKS = [(False, -1, -1, 0.0), (True, -1, -1, 0.0), (False, 1000, 10, 0.0)]  # causal, window, soft cap
lengths, starts = (torch.empty((size,), dtype=torch.int32) for size in (BATCH, BATCH + 1))

for dtype, size, mask in itertools.product(
    (torch.float16, torch.bfloat16), (40, 64, 96, 128, 160, 256), MASKS
):
    k, few = (torch.empty((BATCH, tokens, HEADS, size), dtype=dtype) for tokens in (KEYS, 5))
    for queries in (4096, 4001):
        q = torch.empty((BATCH, queries, HEADS, size), dtype=dtype)
        kernels.fwd(q, k, k, None, None, 0.0, 0.1, *mask, False, None)
    packed = k.reshape((-1, HEADS, size))
    sequences = (starts, starts, None, None, None, None, KEYS, KEYS)
    kernels.varlen_fwd(packed, packed, packed, None, *sequences, 0.0, 0.1, False, *mask, False, None)
    for new, splits in itertools.product((None, few), (1, 2, 4, 8, 16, 32, 64, 128)):
        kernels.fwd_kvcache(few, k, k, new, new, lengths, *[None] * 7, 0.1, *mask, True, splits)
