"""Real tensors: what is read from them, what is made, and who holds them."""

import contextlib
import gc
import re
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import probe
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode

DTYPES = """uint8 int8 int16 int32 int64 uint16 uint32 uint64 bool float16 bfloat16 float32 float64 complex64
complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"""


class Subclass(torch.Tensor):
    """Read through Python's attributes even where DLPack's quick way exists."""


def block():
    return torch.arange(24.0).view(2, 3, 4)


def samples():
    x = block()
    yield from (x, x.permute(2, 0, 1), x[1:, ::2], x[:, :1], x[0, 0, 1], x[:0], x[:1].expand(5, 3, 4))
    yield from (x.as_strided((1, 4), (999, 1)), torch.ones([1] * 20), torch.nn.Parameter(x))
    yield x[0, 0, 0].expand(2**20, 2**20)
    yield from (torch.empty(3, dtype=getattr(torch, name)) for name in DTYPES.split() if hasattr(torch, name))


@pytest.mark.parametrize("subclass", [False, True])
def test_what_is_read(subclass):
    for sample in samples():
        x = sample.as_subclass(Subclass) if subclass else sample
        assert probe.describe(x) == (
            *(x.data_ptr(), list(x.shape), list(x.stride()), x.numel(), x.dtype, x.element_size(), x.device),
            *(x.is_contiguous(), x.is_floating_point(), x.storage_offset(), x.requires_grad),
        )


def test_dimensions_wrap_and_are_checked():
    assert [probe.size(block(), dim) for dim in (-3, -1, 0, 2)] == [2, 4, 2, 4]
    for x, dim in [(block(), 3), (block(), -4), (torch.tensor(1), 0)]:
        with pytest.raises(IndexError, match="Dimension"):
            probe.size(x, dim)


def test_a_typed_pointer_checks_the_dtype():
    assert probe.first_int64(torch.tensor([2**60 + 1])) == (2**60 + 1, 2**60 + 1)
    with pytest.raises(RuntimeError, match="expected scalar type Long but found Int"):
        probe.first_int64(torch.ones(1, dtype=torch.int32))


def test_operators_are_torch_s_own():
    x = block()
    expected = [
        *(
            x.view(6, -1),
            x.view(torch.int32),
            x.transpose(0, -1).reshape(-1),
            x.flatten(1),
            x.permute(2, 0, 1),
        ),
        *(x[1].t(), x.unsqueeze(0).expand(5, -1, -1, -1), x[:, 1], x[:, 1], x[..., 1:4:2], x[..., :2]),
        *(x[1, None, ..., 1::2], x.transpose(1, 2).contiguous(), x.half(), x, x.sum(), x.sum(0)),
        *(x.sum((0, 1), True), x.sum(0), (4 * x + 0.5) * x, x * 0, x * 0 + 7, x),
        *(torch.zeros(2, dtype=torch.int8), torch.ones(2), torch.full((2,), 3, dtype=torch.int32)),
        *(x.permute(2, 0, 1) * 0, torch.ones_like(x).double(), x * 0 + 2.5, torch.zeros(2, 2).t()),
        *(torch.cat([x, x], 1), torch.stack([x, x]), torch.nn.functional.pad(x, (0, 2), value=1)),
    ]
    actual = probe.derive(x)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)
    assert actual[0].data_ptr() == x.data_ptr()


def test_dispatch_and_accessors():
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        assert probe.dispatched_total(block().to(dtype)[:, 1, ::2]) == 4 + 6 + 16 + 18
    with pytest.raises(NotImplementedError, match="not implemented for 'Int'"):
        probe.dispatched_total(block().int())
    with pytest.raises(RuntimeError, match="expected 2 dims"):
        probe.dispatched_total(block())
    with pytest.raises(RuntimeError, match="packed_accessor64"):
        probe.dispatched_total(torch.ones(1).expand(2**16, 2**16))


@pytest.mark.parametrize(("name", "dtype"), [("half", torch.float16), ("bfloat16", torch.bfloat16)])
def test_16_bit_floats_round_as_torch_s_do(name, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    wide = every.float()
    ties = torch.cat([wide[:-1] / 2 + wide[1:] / 2, torch.tensor([65520.0, 1e30, 3.4e38])])
    values = torch.cat([wide, ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(getattr(probe, f"from_{name}")(every), wide, **exactly)
    torch.testing.assert_close(getattr(probe, f"to_{name}")(values), values.to(dtype), **exactly)
    info = torch.finfo(dtype)
    assert getattr(probe, f"{name}_limits")() == [info.min, info.max, info.tiny, info.eps, float("inf")]


def test_half_arithmetic_rounds_its_operands_and_its_result():
    assert (probe.half_sum(2048, 1), probe.half_sum(1, 2049)) == (2048, 2048)


def test_the_default_device_does_not_move_what_c_allocates():
    x = block()
    with torch.device("meta"):
        assert (probe.empty([0]).device, probe.empty_beside(x).device) == (x.device, x.device)


def test_global_settings_are_followed():
    torch.set_default_dtype(torch.float64)
    torch._C._set_deterministic_algorithms(True)
    try:
        assert (probe.empty([1]).dtype, probe.deterministic()) == (torch.float64, True)
    finally:
        torch.set_default_dtype(torch.float32)
        torch._C._set_deterministic_algorithms(False)
    assert (probe.empty([1]).dtype, probe.deterministic()) == (torch.float32, False)


def test_an_error_of_torch_s_comes_out_as_itself():
    error = torch.OutOfMemoryError("out of memory")

    class Full(TorchFunctionMode):
        def __torch_function__(self, *_):
            raise error

    with pytest.raises(torch.OutOfMemoryError) as raised, Full():
        probe.empty([1])
    assert raised.value is error
    assert raised.traceback[-1].name == "__torch_function__"


def test_a_meta_tensor_has_a_shape_and_a_null_pointer():
    assert probe.describe(block().to("meta"))[:2] == (0, [2, 3, 4])
    assert probe.empty_beside(block().to("meta")).is_meta


@pytest.mark.filterwarnings("ignore:.*data pointer")
def test_tensors_that_no_kernel_can_read_are_refused():
    with pytest.raises(RuntimeError, match="FakeTensor"):
        probe.tensor(FakeTensorMode().from_tensor(block()))
    with pytest.raises(RuntimeError, match="storage"):
        probe.tensor(block().to_sparse())
    with pytest.raises(TypeError, match="uint4"):
        probe.tensor(torch.empty(2, dtype=torch.uint4))


def test_a_tensor_comes_back_as_the_same_object():
    x = block().as_subclass(Subclass)
    assert probe.tensor(x) is probe.tensors((x, x))[1] is probe.optional_tensor(x) is x
    assert probe.optional_tensor(None) is probe.undefined() is None


@pytest.mark.parametrize("subclass", [False, True])
def test_no_reference_or_object_is_leaked(subclass):
    x = block().as_subclass(Subclass) if subclass else block()
    calls = [(probe.tensor, x), (probe.tensors, [x, x]), (probe.describe, x), (probe.derive, x)]
    calls += [(probe.tensors, [x, 1]), (probe.pick, x, "1"), (probe.size, x, 9), (probe.derive, x[0])]

    def counts_after(rounds):
        for function, *arguments in calls * rounds:
            with contextlib.suppress(TypeError, IndexError, RuntimeError):
                function(*arguments)
        gc.collect()
        sys._clear_type_cache()  # it holds on to the names that torch looks up
        return sys.getrefcount(x), sys.getrefcount(x.dtype), sys.getallocatedblocks()

    before, after = counts_after(20), counts_after(200)
    assert after[:2] == before[:2]
    assert after[2] - before[2] < 150


def test_a_new_tensor_belongs_to_the_caller_alone():
    made = weakref.ref(probe.empty([4]))
    assert made() is None


def test_sizes_outlive_the_assignment_to_an_argument():
    assert torch.equal(probe.old_sizes(block()), block())


def test_a_kept_tensor_lives_until_it_is_replaced():
    x = block()
    kept = weakref.ref(x)
    probe.keep(x)
    del x
    assert kept() is not None
    probe.keep(block())  # this one is still held when Python ends, which must not crash
    assert kept() is None


def test_tensors_work_on_other_threads_with_the_gil_released():
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(y, block() * 2) for y in pool.map(probe.doubled_on_a_thread, [block()] * 40))


def test_this_torch_has_every_operator_with_the_arguments_that_the_bridge_gives_it():
    lists = (Path(__file__).parents[3] / "src/wheelkiln/bridge/include/wheelkiln/bridge").glob("*.inc")
    calls = [
        found for path in lists for found in re.findall(r', "~?(\w+)\.([\w ]+)"(.*)\)', path.read_text())
    ]
    assert len(calls) > 1500
    for name, words, values in calls:
        overload, *keywords = words.split()
        arguments = getattr(getattr(torch.ops.aten, name), overload)._schema.arguments
        positional = values.count(",") - len(keywords)
        named = {*keywords, *(("dtype", "device", "pin_memory") if "options" in keywords else ())} - {
            "options"
        }
        assert not any(each.kwarg_only for each in arguments[:positional]), name
        assert named <= {each.name for each in arguments}, name
        assert all(each.has_default_value() for each in arguments[positional:] if each.name not in named), (
            name
        )
