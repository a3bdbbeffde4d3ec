"""Calls every launcher in every way that picks another kernel, on tensors that have no memory."""

import itertools

import fp4attn_cuda
import fp4quant_cuda
import torch

BATCH, HEADS, QUERIES, KEYS = 2, 12, 32_768, 4096


def quantised(launcher, tokens, size, dtype, transposed=False):
    rows, columns = (size, tokens) if transposed else (tokens, size)
    values = torch.empty((BATCH, HEADS, rows, columns // 2), dtype=torch.uint8)
    scales = torch.empty((BATCH, HEADS, rows, columns // 16), dtype=torch.float8_e4m3fn)
    launcher(torch.empty((BATCH, HEADS, tokens, size), dtype=dtype), values, scales, 1)
    return values, scales


for dtype, size, per_block in itertools.product((torch.float16, torch.bfloat16), (64, 128), (False, True)):
    values, scales = zip(
        quantised(fp4quant_cuda.scaled_fp4_quant, QUERIES, size, dtype),
        quantised(fp4quant_cuda.scaled_fp4_quant_permute, KEYS, size, dtype),
        quantised(fp4quant_cuda.scaled_fp4_quant_trans, KEYS, size, dtype, transposed=True),
    )
    correction = torch.empty((BATCH, HEADS, QUERIES // 128 if per_block else 1, KEYS))
    fp4attn_cuda.fwd(*values, *scales, correction, KEYS, None, 0.1, False, per_block, dtype == torch.bfloat16)
