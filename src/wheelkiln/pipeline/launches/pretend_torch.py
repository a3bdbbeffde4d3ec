"""As much of torch as a launcher asks for. Its CUDA tensors have a shape and an address, and no memory."""

from __future__ import annotations

import itertools
import math
import sys
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

_STREAM = 0x1234567890
_addresses = itertools.count(0x7F << 40, 1 << 38)
_settings = types.SimpleNamespace(deterministic=False)


class dtype(NamedTuple):
    name: str


class device:
    def __init__(self, name: object) -> None:
        self._name = "cuda:0" if name == "cuda" else str(name)

    def __str__(self) -> str:
        return self._name

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other)

    def __hash__(self) -> int:
        return hash(self._name)


_DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 float8_e4m3fn float8_e5m2"
globals().update({name: dtype(name) for name in _DTYPES.split()})
contiguous_format, preserve_format = "contiguous", "preserve"


class Tensor:
    requires_grad = False

    def __init__(self, shape: Sequence[int], steps: Sequence[int], like: Any, address: int) -> None:
        self.shape, self._steps, self._address = tuple(shape), tuple(steps), address
        self.dtype, self.device = like.dtype, like.device

    def data_ptr(self) -> int:
        return self._address

    def stride(self) -> tuple[int, ...]:
        return self._steps

    def permute(self, order: Sequence[int]) -> Tensor:
        return Tensor([self.shape[n] for n in order], [self._steps[n] for n in order], self, self._address)

    def transpose(self, first: int, second: int) -> Tensor:
        order = list(range(len(self.shape)))
        order[first], order[second] = order[second], order[first]
        return self.permute(order)

    def contiguous(self, **_: object) -> Tensor:
        return self if self._steps == _dense(self.shape) else self.clone()

    def reshape(self, shape: Sequence[int]) -> Tensor:
        rest = math.prod(self.shape) // (abs(math.prod(shape)) or 1)
        sizes = [rest if size == -1 else size for size in shape]
        return Tensor(sizes, _dense(sizes), self, self.contiguous().data_ptr())

    def clone(self, **_: object) -> Tensor:
        return empty_like(self)

    def sum(self, dims: int | Sequence[int], *_: object, **__: object) -> Tensor:
        gone = {dim % len(self.shape) for dim in ([dims] if isinstance(dims, int) else dims)}
        kept = [size for dim, size in enumerate(self.shape) if dim not in gone]
        return empty(kept, dtype=self.dtype, device=self.device)

    def _is_view(self) -> bool:
        return False

    def _in_place(self, *_: object, **__: object) -> Tensor:
        return self

    view = reshape
    zero_ = fill_ = copy_ = add_ = mul_ = detach = _in_place


def _dense(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[n + 1 :]) for n in range(len(shape)))


def get_default_dtype() -> Any:
    return globals()["float32"]


def use_deterministic_algorithms(mode: bool) -> None:
    _settings.deterministic = mode


def are_deterministic_algorithms_enabled() -> bool:
    return _settings.deterministic is True  # `bool` is a dtype here


def empty_strided(shape: Sequence[int], steps: Sequence[int], **options: Any) -> Tensor:
    like = types.SimpleNamespace(
        dtype=options.get("dtype") or get_default_dtype(), device=device(options.get("device", "cuda"))
    )
    return Tensor(shape, steps, like, next(_addresses))


def empty(shape: Sequence[int], *_: object, **options: Any) -> Tensor:
    return empty_strided(shape, _dense(shape), **options)


def empty_like(like: Tensor, *_: object, **options: Any) -> Tensor:
    return empty(like.shape, **{"dtype": like.dtype, "device": like.device, **options})


zeros = ones = full = empty
zeros_like = ones_like = full_like = empty_like


def new_empty(like: Tensor, shape: Sequence[int], **options: Any) -> Tensor:
    return empty(shape, **{"dtype": like.dtype, "device": like.device, **options})


new_zeros = new_ones = new_empty


def sum_out(*_: object, out: Tensor, **__: object) -> Tensor:
    return out


class _Operator:
    """`torch.ops.aten.NAME.OVERLOAD` is the method or the function of that name."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, overload: str) -> Any:
        name = f"{self._name}_out" if overload.endswith("out") else self._name
        return vars(Tensor).get(name) or getattr(sys.modules[__name__], name)


class _Operators:
    def __getattr__(self, name: str) -> _Operator:
        return _Operator(name)


ops = types.SimpleNamespace(aten=_Operators())
cuda = types.SimpleNamespace(current_device=lambda: 0, set_device=lambda index: None, device_count=lambda: 1)
_C = types.SimpleNamespace(_cuda_getCurrentRawStream=lambda index: _STREAM)
