"""SageAttention 3's kernel test. It needs an sm120 or sm121 GPU, the wheel, torch and pytest.

FP4 is so coarse that a wrong key or scale can hide in the error on random input. So most cases use inputs
that FP4 holds exactly, and whose result is known. No GPU has run this file: its limits are an emulation's.
"""

import pytest
import torch
from sageattn3 import _guards, sageattn3_blackwell

DEVICE = "cuda"
# The reference must be true float32, whatever the environment asks for.
torch.backends.cuda.matmul.allow_tf32 = False
# On normal random input the emulation gives 0.981 to 0.985, and 0.17 to 0.20.
LOWEST_COSINE, HIGHEST_RELATIVE_L1 = 0.97, 0.24
# Queries and keys: whole tiles, each kind of ragged end, and more key tiles than the kernel has stages.
LENGTHS = [(128, 128), (256, 77), (1, 141), (333, 250), (130, 1025)]

pytestmark = pytest.mark.filterwarnings("error:SageAttention 3 has no kernel")  # or torch would be tested
each_length = pytest.mark.parametrize(("queries", "keys"), LENGTHS)


@pytest.fixture(
    params=[(t, s, m) for t in ("float16", "bfloat16") for s in (64, 128) for m in (True, False)],
    ids=lambda kernel: f"{kernel[0]}-{kernel[1]}-{'block' if kernel[2] else 'one'}_mean",
)
def kernel(request):
    """A call that runs in one of the eight kernels, and that kernel's type and head size."""
    name, size, per_block_mean = request.param
    dtype = getattr(torch, name)

    def attend(*inputs):
        output = sageattn3_blackwell(*(x.to(dtype) for x in inputs), per_block_mean=per_block_mean)
        assert output.dtype == dtype
        assert output.shape == inputs[0].shape
        return output.float()

    return attend, size


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def normal(*shape):
    return torch.randn(shape).to(DEVICE)  # the same numbers on every device


def exact_values(batch, heads, tokens, size):
    """Each 16 tokens of a channel share a scale. Here each such group has its own power of two."""
    powers = torch.randint(-2, 3, (batch, heads, -(-tokens // 16), size)).repeat_interleave(16, 2)
    return 3 * normal(batch, heads, tokens, size).sign() * 2.0 ** powers[:, :, :tokens].to(DEVICE)


def reference(q, k, v):
    return (q.float() @ k.float().transpose(-1, -2) / q.size(-1) ** 0.5).softmax(-1) @ v.float()


def judge(record_property, output, expected):
    cosine = torch.nn.functional.cosine_similarity(output.float().flatten(), expected.flatten(), dim=0).item()
    error = ((output - expected).abs().sum() / expected.abs().sum()).item()
    record_property("cosine", cosine)
    record_property("relative_l1", error)
    assert cosine >= LOWEST_COSINE
    assert error <= HIGHEST_RELATIVE_L1


def look_up(attend, batch, heads, queries, keys, size):
    """Each query points at one key, beginning with the last, so its output is that key's value."""
    k, v = normal(batch, heads, keys, size).sign(), exact_values(batch, heads, keys, size)
    chosen = (keys - 1 - torch.arange(queries, device=DEVICE) * max(1, keys // queries)) % keys
    torch.testing.assert_close(attend(8 * k[:, :, chosen], k, v), v[:, :, chosen], rtol=0.02, atol=0.02)


@each_length
def test_each_query_finds_its_key(kernel, queries, keys):
    attend, size = kernel
    look_up(attend, 2, 3, queries, keys, size)


@each_length
def test_equal_scores_give_the_mean_of_the_real_keys(kernel, queries, keys):
    """One key too many or too few moves the mean by more than is allowed."""
    attend, size = kernel
    v = exact_values(2, 3, keys, size)
    output = attend(0 * normal(2, 3, queries, size), normal(2, 3, keys, size), v)
    torch.testing.assert_close(output, v.mean(2, keepdim=True).expand_as(output), rtol=0.01, atol=0.002)


@pytest.mark.parametrize(("queries", "keys"), [(512, 512), (333, 1025)])
def test_random_input(kernel, queries, keys, record_property):
    attend, size = kernel
    q, k, v = (normal(2, 3, n, size) for n in (queries, keys, keys))
    judge(record_property, attend(q, k, v), reference(q, k, v))


def test_offsets_in_q_and_k_cost_no_accuracy(kernel, record_property):
    """Q's offset reaches the scores only through the correction, and K's must be taken out."""
    attend, size = kernel
    q, k, v = (normal(1, 4, 512, size) for _ in range(3))
    q, k = q + normal(1, 4, 1, size), k + 8 * normal(1, 4, 1, size)
    judge(record_property, attend(q, k, v), reference(q, k, v))


def test_more_tiles_than_the_kernel_has_blocks(kernel):
    """It launches 170, and each then takes several tiles in turn."""
    attend, size = kernel
    look_up(attend, 3, 32, 512, 200, size)


def test_views_give_the_same_result_and_stay_unchanged():
    packed = normal(2, 300, 3, 4, 64).half()
    before = packed.clone()
    q, k, v = (x.transpose(1, 2) for x in packed.unbind(2))
    output = sageattn3_blackwell(q, k, v)
    assert torch.equal(packed, before)
    expected = sageattn3_blackwell(q.contiguous(), k.contiguous(), v.contiguous())
    assert (output - expected).abs().mean() <= 0.02 * expected.abs().mean()  # K's mean may round otherwise


def test_a_misaligned_v():
    q, k = normal(2, 1, 2, 128, 64).half()
    v = normal(1 + q.numel()).half()[1:].view_as(q)
    assert torch.equal(sageattn3_blackwell(q, k, v), sageattn3_blackwell(q, k, v.clone()))


def test_grouped_heads(record_property):
    q, k, v = (normal(2, heads, 256, 64).half() for heads in (6, 2, 2))
    expected = reference(q, k.repeat_interleave(3, 1), v.repeat_interleave(3, 1))
    judge(record_property, sageattn3_blackwell(q, k, v), expected)


def test_a_large_call_is_split_by_batch_and_head(monkeypatch):
    monkeypatch.setattr(_guards, "SPLIT_FROM", 2 * 256 * 64)
    look_up(lambda *inputs: sageattn3_blackwell(*(x.half() for x in inputs)).float(), 3, 5, 256, 200, 64)


@pytest.mark.parametrize("case", ["a mask", "causal", "another scale", "head sizes", "gradients"])
def test_what_the_kernel_lacks_goes_to_torch(case):
    q, k, v = normal(3, 1, 2, 200, 80 if case == "head sizes" else 64).half()
    q.requires_grad_(case == "gradients")
    options = {
        "a mask": {"attn_mask": normal(200, 200) > 0},
        "causal": {"is_causal": True},
        "another scale": {"scale": 0.3},
    }.get(case, {})
    with pytest.warns(UserWarning, match=case):
        output = sageattn3_blackwell(q, k, v, **options)
    torch.testing.assert_close(output, torch.nn.functional.scaled_dot_product_attention(q, k, v, **options))


def test_a_cuda_graph_replays_it(record_property):
    """That takes launches on torch's current stream."""
    q, k, v = normal(3, 1, 4, 500, 128).half()
    sageattn3_blackwell(q, k, v)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = sageattn3_blackwell(q, k, v)
    v.normal_()
    graph.replay()
    judge(record_property, output, reference(q, k, v))
