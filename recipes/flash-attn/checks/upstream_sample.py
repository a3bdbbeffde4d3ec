"""Runs flash-attn's own tests on a seeded sample of their half a million combinations of parameters."""

import importlib
import random
import sys
import types
from unittest import mock

import pytest
import torch
from option import IS_INFERENCE

# How many combinations of each test are drawn for each of its head sizes.
FORWARD = {
    "test_flash_attn_qkvpacked": 12,
    "test_flash_attn_varlen_qkvpacked": 12,
    "test_flash_attn_output": 40,
    "test_flash_attn_varlen_output": 40,
    "test_flash_attn_causal": 16,
    "test_flash_attn_varlen_causal": 24,
    "test_flash_attn_splitkv": 24,
    "test_flash_attn_kvcache": 120,
    "test_flash_attn_race_condition": 1,
}
BACKWARD = {
    "test_flash_attn_bwd_overflow": 4,
    "test_flash_attn_bwd_transpose": 4,
    "test_flash_attn_bwd_varlen_overflow": 2,
    "test_flash_attn_deterministic": 2,
    "test_flash_attn_varlen_deterministic": 2,
}
DRAWS = FORWARD if IS_INFERENCE else FORWARD | BACKWARD
NOT_IN_INFERENCE = ("dropout_p", "alibi", "softcap")
# Upstream lists one value of each, which would leave kernels and arguments untried.
MORE_FOR_THE_CACHE = {"dtype": [torch.float16, torch.bfloat16], "has_batch_idx": [False, True]}
LONG, MEMORY_FOR_LONG = 20_000, 30 << 30  # keys, and the bytes that the reference wants beyond them


def rotated(x, cos, sin, seqlen_offsets, interleaved):
    """The tests' reference for rotary embeddings. Upstream's needs Triton, which many machines lack."""
    positions = seqlen_offsets[:, None].long() + torch.arange(x.size(1), device=x.device)
    cos, sin = (table[positions][:, :, None].float() for table in (cos, sin))
    half = cos.size(-1)
    first, second = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
        if interleaved
        else (slice(half), slice(half, 2 * half))
    )
    result = x.clone()
    result[..., first] = x[..., first] * cos - x[..., second] * sin
    result[..., second] = x[..., first] * sin + x[..., second] * cos
    return result


def load():
    rotary = types.ModuleType("flash_attn.layers.rotary")
    rotary.apply_rotary_emb = rotated
    sys.modules[rotary.__name__] = rotary
    try:
        return importlib.import_module("upstream_tests")
    finally:
        del sys.modules[rotary.__name__]


UPSTREAM = load()


def axes_of(test):
    """Its parameters' values, by their names as `parametrize` has them."""
    marks = getattr(UPSTREAM, test).pytestmark
    axes = {mark.args[0]: list(mark.args[1]) for mark in marks if mark.name == "parametrize"}
    if test == "test_flash_attn_kvcache":
        axes |= MORE_FOR_THE_CACHE
    if IS_INFERENCE:
        axes |= {name: [x for x in axes[name] if not x] for name in NOT_IN_INFERENCE if name in axes}
    return axes


def drawn(test, head_size):
    """Without end."""
    axes, seeded = axes_of(test) | {"d": [head_size]}, random.Random(f"{test} {head_size}")
    is_small = torch.cuda.get_device_properties("cuda").total_memory < MEMORY_FOR_LONG
    while True:
        arguments = {}
        for names, values in axes.items():
            value = seeded.choice(values)
            arguments |= zip(names.split(","), value) if "," in names else {names: value}
        # The test allows the rotated keys an error of 0.001, which is less than one step of bf16.
        is_too_coarse = arguments.get("rotary_fraction") and arguments["dtype"] == torch.bfloat16
        if not is_too_coarse and not (is_small and arguments.get("seqlen_k", 0) > LONG):
            yield arguments


def no_gradients(outputs, inputs, grad_outputs):
    """The tests check outputs and gradients together. With zeros on both sides, they check the outputs."""
    return tuple(map(torch.zeros_like, [inputs] if torch.is_tensor(inputs) else inputs))


def failures(test, head_size):
    """A combination that the test skips does not count as a draw."""
    found, left = [], DRAWS[test]
    with mock.patch("torch.autograd.grad", no_gradients if IS_INFERENCE else torch.autograd.grad):
        for arguments in drawn(test, head_size):
            try:
                getattr(UPSTREAM, test)(**arguments)
            except pytest.skip.Exception:
                continue
            except AssertionError as error:
                found.append(f"{arguments}: {str(error).splitlines()[0]}")
            if not (left := left - 1):
                break
    return found
