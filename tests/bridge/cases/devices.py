"""The rules on devices, streams and errors, on the pretend runtime of extension/two_gpus.cpp."""

from concurrent.futures import ThreadPoolExecutor

import probe
import pytest
import torch
from torch.overrides import TorchFunctionMode

CPU = torch.ones(2)


def on_gpu(index):
    class OnGpu(torch.Tensor):
        device = torch.device("cuda", index)

    return CPU.as_subclass(OnGpu)


@pytest.fixture(autouse=True)
def torch_with_two_gpus(monkeypatch):
    """As with a real driver, torch and the module share each thread's current device."""
    monkeypatch.setattr(torch.cuda, "current_device", probe.context)
    monkeypatch.setattr(torch.cuda, "set_device", probe.set_context)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", probe.set_context)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 2**40 + index, raising=False)
    probe.set_context(0)


def test_the_first_cuda_tensor_s_device_is_current_during_the_call_only():
    assert probe.where([CPU, on_gpu(1), on_gpu(0)]) == (1, 2**40 + 1, 9)
    assert probe.context() == 0
    assert probe.where([on_gpu(0)]) == (0, 2**40, 8)


def test_with_no_cuda_tensor_the_current_device_stands():
    probe.set_context(1)
    assert probe.where([CPU]) == (1, 2**40 + 1, 9)


def test_the_device_is_put_back_after_an_error():
    for x, message in [(on_gpu(1), "Dimension"), (on_gpu(5), "invalid device")]:
        with pytest.raises((IndexError, RuntimeError), match=message):
            probe.size(x, 9)
        assert probe.context() == 0


def test_the_device_is_put_back_by_a_torch_without_the_private_function(monkeypatch):
    monkeypatch.delattr(torch.cuda, "_maybe_exchange_device")
    assert (probe.where([on_gpu(1)])[0], probe.context()) == (1, 0)


def test_guards_nest():
    assert probe.guarded(on_gpu(1), on_gpu(0)) == [1, 0, 1]
    with pytest.raises(RuntimeError, match="needs a CUDA device"):
        probe.guarded(on_gpu(1), CPU)


def test_a_new_thread_is_given_a_context_once():
    before = probe.devices_set()
    with ThreadPoolExecutor(1) as pool:
        list(pool.map(probe.tensor, [on_gpu(0)] * 3))
    assert probe.devices_set() == before + 1


def test_allocation_names_the_tensor_s_device_and_a_dtype():
    asked, x = {}, on_gpu(1)

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            asked.update(options or {})
            return CPU if function is torch.ops.aten.empty.memory_format else function(*arguments)

    with Recorder():
        probe.empty_beside(x)
    assert asked == {"device": torch.device("cuda:1"), "dtype": torch.float32, "memory_format": None}


def test_a_launch_that_failed_silently_raises():
    with pytest.raises(RuntimeError, match=r"no kernel image.*no code for this GPU"):
        probe.failed_launch(on_gpu(0), False)
    with pytest.raises(RuntimeError, match="no kernel image"):
        probe.failed_launch_without_tensors()


def test_a_failed_launch_is_not_blamed_on_the_next_call():
    with pytest.raises(RuntimeError, match="own error"):
        probe.failed_launch(on_gpu(0), True)
    assert probe.size(on_gpu(0), 0) == 2


def test_cpu_work_leaves_the_runtime_asleep():
    probe.tensor(on_gpu(0))
    before = probe.runtime_calls()
    probe.tensor(CPU), probe.empty([2])
    assert probe.runtime_calls() == before


def test_philox_takes_its_numbers_from_the_generator_in_fours(monkeypatch):
    class Generator:
        def __init__(self, seed, device="cuda:0"):
            self.device, self.offset = torch.device(device), 0
            self.initial_seed, self.get_offset = lambda: seed, lambda: self.offset

        def set_offset(self, offset):
            self.offset = offset

    monkeypatch.setattr(torch, "Generator", Generator)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "default_generators", (Generator(1), Generator(2)))
    own = Generator(2**64 - 1)
    drawn = [probe.philox(own, 5), probe.philox(None, 4), probe.philox(own, 1), probe.philox(None, 4)]
    assert (drawn, own.offset) == ([(2**64 - 1, 0), (1, 0), (2**64 - 1, 8), (1, 4)], 12)
    probe.set_context(1)
    assert probe.philox(None, 4) == (2, 0)
    with pytest.raises(RuntimeError, match="found 'cpu'"):
        probe.philox(Generator(1, "cpu"), 4)


def test_scratch_memory_comes_from_torch_s_allocator_and_goes_back(monkeypatch):
    freed = []
    monkeypatch.setattr(torch.cuda, "caching_allocator_alloc", lambda size: 2**40 + size)
    monkeypatch.setattr(torch.cuda, "caching_allocator_delete", freed.append)
    assert (probe.scratch(8), probe.scratch(0), freed) == (2**40 + 8, 0, [2**40 + 8])


def test_memory_of_another_gpu_is_not_wrapped_as_this_one_s():
    with pytest.raises(RuntimeError, match="does not match device of data cuda:1"):
        probe.blob_on_the_first_gpu()
