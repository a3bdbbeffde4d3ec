"""Runs sageattn3's kernel test on the CPU, with its real Python files and an emulation of its two modules.

Usage: python sageattn3_on_cpu.py TREE CHECKS. Its last line is JSON: by fault, each case's result.
The emulation follows the kernel's arithmetic. It keeps rounded values as floats, and has no packed layout.
"""

import json
import os
import sys
import types

import pytest
import torch

TILE, GROUP = 128, 16
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
TREE, CHECKS = sys.argv[1:]
# The eight kernels are one here, so the cases of one stand for all. A fault is shown a few of them.
ONE_KERNEL = "not graph and not more_tiles and (bfloat16-64-block or not float16)"
FEW = "bfloat16-64-block and (1-141 or 333-250 or offsets)"
fault = "none"


def to_fp4(x):
    return x.sign() * FP4[torch.bucketize(x.abs().contiguous(), (FP4[1:] + FP4[:-1]) / 2)]


def to_fp8(x):
    return x.clamp(max=448).to(torch.float8_e4m3fn).float()


def rounded(x):
    """In groups along the last axis, each with an FP8 scale."""
    groups = x.float().unflatten(-1, (-1, GROUP))
    scales = to_fp8(groups.abs().amax(-1, keepdim=True) / 6)
    values = to_fp4((groups / scales).nan_to_num(0, 0, 0))
    return (values * (scales.roll(1, -2) if fault == "scales" else scales)).flatten(-2)


def quantiser(transposed):
    def quantise(x, packed, _scales, _layout):
        packed.values_ = rounded(x.transpose(2, 3)).transpose(2, 3) if transposed else rounded(x)

    return quantise


def padding(keys, padded):
    place = torch.arange(padded)
    if fault == "padding":  # upstream's: by the place of each key among the permuted ones
        place = place // 32 * 32 + place % 8 // 2 * 8 + place % 32 // 8 * 2 + place % 2
    return place >= keys


def fwd(q, k, v, _q_scales, _k_scales, _v_scales, delta_s, keys, _out, scale, _causal, per_block, is_bf16):
    q, k, v = q.values_, k.values_, v.values_
    correction = delta_s.repeat_interleave(TILE, 2) if per_block else delta_s
    scores = (q @ k.transpose(2, 3) + correction * (fault != "correction")) * scale
    scores = scores.masked_fill(padding(keys, k.size(2)), -torch.inf)
    highest, total, output = torch.tensor(-torch.inf), 0, 0
    for number, start in enumerate(reversed(range(0, k.size(2), TILE))):
        groups = scores[..., start : start + TILE].unflatten(-1, (-1, GROUP))
        tops = groups.amax(-1, keepdim=True)
        tops = tops if number else tops.clamp(min=0)  # the kernel's first maxima start from zero
        before, highest = highest, torch.maximum(highest, tops.amax(-2))
        weights = to_fp8(448 * (tops - highest[..., None]).exp()) / (448 * 6)
        weights = weights * to_fp4(6 * (groups - tops).exp().nan_to_num(0))
        kept = (before - highest).exp()
        total = total * kept + (groups.flatten(-2) - highest).exp().sum(-1, keepdim=True)
        if not (fault == "tile" and number == 1):
            output = output * kept + weights.flatten(-2) @ v[:, :, start : start + TILE]
    return (output / total).to(torch.bfloat16 if is_bf16 else torch.float16), None


class OnTheCpu:
    def __init__(self):
        self.results = {}

    def pytest_collection_modifyitems(self, items):
        items[0].module.DEVICE = "cpu"

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or report.failed:
            name = report.nodeid.partition("::")[2]
            self.results[name] = {"passed": report.passed, **dict(report.user_properties)}


sys.path.insert(0, TREE)
sys.modules["fp4attn_cuda"] = types.SimpleNamespace(fwd=fwd)
sys.modules["fp4quant_cuda"] = types.SimpleNamespace(
    scaled_fp4_quant=quantiser(False),
    scaled_fp4_quant_permute=quantiser(False),
    scaled_fp4_quant_trans=quantiser(True),
)
torch.set_num_threads(1)
results = {}
for fault in ("none", "padding", "scales", "tile", "correction"):
    plugin, cases = OnTheCpu(), ONE_KERNEL if fault == "none" else FEW
    options = [
        "-q",
        "--tb=no",
        "-p",
        "no:cacheprovider",
        "-c",
        os.devnull,
        f"--rootdir={CHECKS}",
        "-k",
        cases,
    ]
    pytest.main([f"{CHECKS}/test_kernels.py", *options], plugins=[plugin])
    results[fault] = plugin.results
print(json.dumps(results))
