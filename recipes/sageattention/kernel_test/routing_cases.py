"""`sageattn` as programs meet it, with its routing on: every call that SDPA takes gets SDPA's answer."""

import random
import subprocess
import sys
from pathlib import Path

import pytest
import sageattention
import torch
from accuracy import reference
from backends import AUTO, DEVICE, DIRECT, TRITON, needs_triton
from inputs import normal
from runtime_cases import milliseconds
from sageattention import _guards, _routing
from torch.nn.functional import scaled_dot_product_attention as sdpa


@pytest.fixture
def routing(monkeypatch):
    """Turns it on, and lists the calls that were routed."""
    calls, real = [], _routing.routed_to_sdpa
    monkeypatch.setattr(_routing, "ENABLED", True)
    monkeypatch.setattr(_guards, "_seen", {})
    monkeypatch.setattr(_routing, "routed_to_sdpa", lambda *args: calls.append(args) or real(*args))
    return calls


def test_inputs_that_need_a_gradient_get_the_right_one():
    def gradients(attend):
        tensors = [x.requires_grad_() for x in normal(256)]
        (tensors[0] + attend(*tensors)).float().square().sum().backward()
        return [x.grad for x in tensors]

    torch.testing.assert_close(gradients(AUTO), gradients(sdpa), atol=0.01, rtol=0.01)


def test_what_a_causal_mask_hides_has_no_effect(routing):
    q, k, v = normal(8192)
    before = AUTO(q, k, v, is_causal=True)[:, :, :5000]
    k[:, :, 5000:], v[:, :, 5000:] = 3000, 3000
    assert torch.equal(AUTO(q, k, v, is_causal=True)[:, :, :5000], before)


def test_a_query_that_sees_no_key_gets_zeros(routing, check):
    q, k, v = normal()
    keep = (torch.arange(1024, device=DEVICE) > 0)[:, None].expand(1024, 1024)
    output = AUTO(q, k, v, attn_mask=keep)
    assert not output[:, :, 0].any()
    check(AUTO, output[:, :, 1:], reference(q, k, v)[0][:, :, 1:])


def test_only_sageattn_is_routed_and_only_by_the_table(routing, monkeypatch):
    monkeypatch.setattr(_routing, "FASTER_FROM", dict.fromkeys(range(200), {64: 4096, 128: 1024}))  # noqa: RUF024
    monkeypatch.setattr(_routing, "FEWEST_SCORES", 0)
    for backend in DIRECT:
        backend(*normal(1023))
    AUTO(*normal(1024))
    assert not routing
    for tensors in (normal(1023), normal(1024, 77), normal(77, 1024), normal(size=64)):
        assert torch.equal(AUTO(*tensors), sdpa(*tensors))
    assert len(routing) == 4


@pytest.mark.parametrize("layout", ["HND", "NHD"])
@pytest.mark.parametrize("is_routed", [False, True])
def test_later_calls_of_one_kind_get_their_own_answers(is_routed, layout, routing, monkeypatch, check):
    """`sageattn` keeps what it worked out for the first. The third one's rows do not start on 16 bytes."""
    monkeypatch.setattr(_routing, "sdpa_is_faster", lambda *_: is_routed)
    calls = (
        (0, torch.float16),
        (8, torch.float16),
        (1, torch.float16),
        (0, torch.bfloat16),
        (0, torch.bfloat16),
    )
    for seed, (offset, dtype) in enumerate(calls):
        tensors = (x if layout == "HND" else x.transpose(1, 2) for x in normal(seed=seed, dtype=dtype))
        q, k, v = (x.new_empty(x.numel() + offset)[offset:].view(x.shape).copy_(x) for x in tensors)
        check(AUTO, AUTO(q, k, v, tensor_layout=layout), reference(q, k, v, layout)[0])
    assert len(routing) == len(calls) * is_routed


@pytest.mark.parametrize("backend", [AUTO, *DIRECT])
def test_one_value_for_every_token(backend, check):
    q, k, v = normal()
    v = v[:, :, :1].expand_as(k)
    check(backend, backend(q, k, v), reference(q, k, v)[0])


def test_a_float32_bias_keeps_its_steps(check):
    q, k, v = normal(dtype=torch.bfloat16)
    bias = (1000 + 0.01 * torch.arange(1024, device=DEVICE)).expand(1024, 1024)
    check(AUTO, AUTO(q, k, v, attn_mask=bias), reference(q, k, v, attn_mask=bias)[0])


def test_it_may_stand_in_for_sdpa_itself(routing, monkeypatch, check):
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", sageattention.sageattn)
    q, k, v = normal(size=160)
    check(AUTO, torch.nn.functional.scaled_dot_product_attention(q, k, v), reference(q, k, v)[0])


@needs_triton
@pytest.mark.parametrize("tokens", [256, 8192])
def test_a_compiled_call_is_routed_alike(tokens, monkeypatch, check):
    monkeypatch.setattr(_routing, "ENABLED", True)
    q, k, v = (x.transpose(1, 2) for x in normal(tokens))
    torch.compiler.reset()
    compiled = torch.compile(sageattention.sageattn, fullgraph=True, options={"compile_threads": 1})
    check(AUTO, compiled(q, k, v, "NHD"), reference(q, k, v, "NHD")[0])


def random_call(seed, *, any_kind):
    """Without `any_kind`, only what the kernels themselves take."""
    pick, generator = random.Random(seed).choice, torch.Generator().manual_seed(seed)
    size = pick([20, 40, 64, 80, 128, 128, *([160, 256] if any_kind else [])])
    dtype = pick([torch.float16, torch.bfloat16, *([torch.float32] if any_kind else [])])
    batch, heads, group, layout = pick([1, 3]), pick([1, 2, 5]), pick([1, 1, 2]), pick(["HND", "NHD"])
    queries, keys = pick([1, 63, 129, 500, 1100]), pick([1, 7, 64, 77, 257, 1100])
    spread = pick([1e-2, 1, 1, 100])  # Q makes up for K's, so that the scores stay ordinary

    def tensor(heads, tokens, factor, offset=0):
        shape = (batch, heads, tokens, size) if layout == "HND" else (batch, tokens, heads, size)
        x = ((torch.randn(shape, generator=generator) + offset) * factor).to(DEVICE, dtype)
        views = [
            x,
            x.transpose(1, 2).contiguous().transpose(1, 2),
            torch.nn.functional.pad(x, (8, 8))[..., 8:-8],
            torch.nn.functional.pad(x, (1, 2))[..., 1:-2],
            x.transpose(2, 3).contiguous().transpose(2, 3),
            x[:1].expand(shape),
        ]
        return pick(views)

    q = tensor(heads * group, queries, 1 / spread)
    k, v = tensor(heads, keys, spread, pick([0, 5])), tensor(heads, keys, pick([1e-2, 1, 1e3]), pick([0, 1]))
    options = {"tensor_layout": layout, "sm_scale": pick([None, 0.5 * size**-0.5])}
    kind = pick([None, None, "causal", *(["boolean", "bias"] if any_kind else [])])
    bias = torch.randn(pick([1, batch]), 1, queries, keys, generator=generator).to(DEVICE, dtype)
    bias[..., 0] = 1
    options["is_causal"] = kind == "causal"
    if kind in ("boolean", "bias"):
        options["attn_mask"] = bias > 0 if kind == "boolean" else bias
    return q, k, v, options


@pytest.mark.parametrize("seed", range(60))
def test_any_call_that_sdpa_takes(seed, routing, check):
    q, k, v, options = random_call(seed, any_kind=True)
    output = AUTO(q, k, v, **options)
    assert output.dtype == q.dtype
    check(AUTO, output, reference(q, k, v, **options)[0])


@pytest.mark.parametrize("backend", [b for b in DIRECT if b.function != TRITON])
@pytest.mark.parametrize("seed", range(40))
def test_any_call_that_a_backend_takes(seed, backend, check):
    q, k, v, options = random_call(seed, any_kind=False)
    check(backend, backend(q, k, v, **options), reference(q, k, v, **options)[0])


WITHOUT_TRITON = """
import sys
sys.path.insert(0, sys.argv[1])
sys.modules["triton"] = None  # so that importing it fails
import torch
import sageattention

q = torch.randn(1, 8, 8192, 128, device="cuda", dtype=torch.bfloat16)
for options in ({}, {"is_causal": True}, {"attn_mask": q[0, 0, None, :, 0] > 0}, {"return_lse": True}):
    sageattention.sageattn(q, q, q, **options)
torch.cuda.synchronize()
"""


def test_sageattn_needs_no_triton():
    folder = Path(sageattention.__file__).parents[1]
    done = subprocess.run(
        [sys.executable, "-B", "-c", WITHOUT_TRITON, folder], capture_output=True, check=False
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")


@pytest.mark.parametrize("size", [64, 128])
def test_from_which_length_the_kernels_are_faster(size, record_property):
    """This GPU's row for the table in _routing.py. Speed is recorded and never judged."""
    faster_from = 0  # never
    for tokens in (16384, 12288, 8192, 6144, 4096, 3072, 2048, 1024, 512):
        tensors = torch.randn(3, 1, 24, tokens, size, device=DEVICE, dtype=torch.bfloat16)
        assert AUTO(*tensors).isfinite().all()
        if milliseconds(lambda x=tensors: AUTO(*x)) > milliseconds(lambda x=tensors: sdpa(*x)):
            break
        faster_from = tokens
    record_property("head_size", size)
    record_property("faster_from", faster_from)
