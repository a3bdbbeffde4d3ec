"""A call of a CUDA backend: the fused pre-pass, and then upstream's attention kernel or ours for Hopper.

Added by wheelkiln's recipe. `_guards` has checked the arguments.
"""

import functools
import importlib
from typing import Any, Callable, NamedTuple

import torch
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from . import _prepass

Run = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], Any]  # takes q, k and v

FP16_MAX = 65504.0
FP16_ROOM = 2.0**14  # leaves room for rounding
LN_2 = 0.6931471805599453
# The kernels subtract a rounded maximum from each score, so that a larger score could give NaN. Long before
# this bound, a softmax only picks the largest score, and Q can be scaled down without changing which.
SCORE_BOUND = 2.0**24
UNTOUCHED, HALVES, FP8, TILES = range(4)  # what the pre-pass makes of V
V_SCALE, V_MEAN, K_MEAN, PLANES = 0, 1, 2, 4


class Kernel(NamedTuple):
    launcher: str
    v_peak: float  # to which V's channels are scaled, as the kernel's sums must not overflow
    with_v_mean: str = ""  # the launcher for smooth_v, if this kernel has a use for that


_FP8 = "qk_int8_sv_f8_accum_{}_fuse_v_scale_{}".format
# By the module, and by pv_accum_dtype.
KERNELS = {
    80: {
        "fp32": Kernel("qk_int8_sv_f16_accum_f32_attn", FP16_ROOM),
        "fp16+fp32": Kernel("qk_int8_sv_f16_accum_f16_attn_inst_buf", FP16_ROOM / 64),
        "fp16": Kernel("qk_int8_sv_f16_accum_f16_attn", FP16_ROOM, "qk_int8_sv_f16_accum_f16_attn"),
    },
    89: {
        "fp32": Kernel(_FP8("f32", "attn"), 448.0, _FP8("f32", "fuse_v_mean_attn")),
        "fp32+fp32": Kernel(_FP8("f32", "attn_inst_buf"), 448.0),
        "fp32+fp16": Kernel(_FP8("f16", "attn_inst_buf"), 2.25),
    },
    90: {"fp32+fp32": Kernel(_FP8("f32", "attn_inst_buf"), 448.0)},
}


def attend(q: Any, k: Any, v: Any, *settings: Any) -> Any:
    """`settings` are the fields of `Settings`."""
    # A Python operator costs more than all the rest, and an eager call needs none.
    output, lse = (_operator if is_traced(q, k, v) else _attend)(q, k, v, *settings)
    if q.size(3) % 64:
        output = output[..., : q.size(3)]
    return (output, lse) if settings[-1] else output


def is_traced(q: Any, k: Any, v: Any) -> bool:
    """A subclass may have no memory of its own, and only an operator unwraps it."""
    return is_compiling() or not type(q) is type(k) is type(v) is torch.Tensor


def needs_gradient(q: Any, k: Any, v: Any, mask: Any = None) -> bool:
    if forward_ad._current_level >= 0:  # a tensor with a tangent does not say so
        return True
    asks = q.requires_grad or k.requires_grad or v.requires_grad or (mask is not None and mask.requires_grad)
    return asks and torch.is_grad_enabled()


def for_the_like(q: Any, k: Any, v: Any, *settings: Any) -> Run | None:
    """`attend` for a later call with these strides and these shapes of Q and K, if it is a plain one.

    The result checks all else itself, and gives None for a call that differs.
    """
    how, device, dtype, shape = Settings._make(settings), q.get_device(), q.dtype, v.shape
    if q.size(3) % 64 or how.return_lse or not all(map(has_aligned_rows, (q, k, v))):
        return None
    run = _planned(q, k, v, how)

    def attend_alike(q: Any, k: Any, v: Any) -> Any:
        if (
            is_compiling()  # it may take up this function after giving up on the caller
            or not dtype is q.dtype is k.dtype is v.dtype
            or not device == k.get_device() == v.get_device() == torch._C._cuda_getDevice()
            or v.shape != shape
            or needs_gradient(q, k, v)
            or (q.data_ptr() | k.data_ptr() | v.data_ptr()) % 16
        ):
            return None
        return run(q, k, v)[0]

    return attend_alike


class Settings(NamedTuple):
    module: int
    mode: str
    per_thread: bool
    by_head: bool
    is_causal: bool
    sm_scale: float
    smooth_k: bool
    smooth_v: bool
    return_lse: bool


class Call:
    """Q, K and V as our modules take them, but for their addresses. csrc/prepass/job.h explains them."""

    def __init__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, how: Settings) -> None:
        head, token = (1, 2) if how.by_head else (2, 1)
        queries, keys, q_at, k_at, v_at = q.shape, k.shape, q.stride(), k.stride(), v.stride()
        batch, size, heads, tokens = queries[0], queries[3], keys[head], keys[token]
        self.sizes = batch, queries[head], queries[token], heads, tokens, size, 64 if size <= 64 else 128
        self.device, self.shape, self.is_dense = q.get_device(), tuple(queries), q.is_contiguous()
        self.of_q = q_at[0], q_at[head], q_at[token], queries[head]
        self.of_k = k_at[0], k_at[head], k_at[token], heads, tokens
        self.of_v = v_at[0], v_at[head], v_at[token], heads, tokens
        self.is_bf16, self.chunks = q.dtype == torch.bfloat16, min(-(-tokens // 256), 64)
        self.score_limit = float("inf") if how.return_lse else SCORE_BOUND / (127 * size * how.sm_scale)


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *settings: Any) -> Any:
    """The output, whose heads may be padded, and the LSE."""
    if q.get_device() != torch._C._cuda_getDevice():
        with torch.cuda.device(q.get_device()):
            return _attend(q, k, v, *settings)
    q, k, v = _readable(q), _readable(k), _readable(v)
    return _planned(q, k, v, Settings._make(settings))(q, k, v)


def _planned(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, how: Settings) -> Run:
    """The result may be kept for later calls, so it holds no tensor."""
    return (_with_our_kernel if _is_ours(how) else _with_upstreams_kernel)(Call(q, k, v, how), how)


def _is_ours(how: Settings) -> bool:
    return how.module == 90 and how.per_thread


def _with_our_kernel(call: Call, how: Settings) -> Run:
    (batch, q_heads, queries, heads, keys, size, width), device = call.sizes, call.device
    tiles, all_heads = -(-keys // 128), batch * heads
    k_scale_at = all_heads * tiles * 256 * width
    channels_at = k_scale_at + all_heads * tiles * 16
    space_bytes = channels_at + (PLANES + 6 * call.chunks) * all_heads * width * 4
    strides = (queries * size, size) if how.by_head else (size, q_heads * size)
    to_prepare = batch, size, call.chunks, call.is_bf16, TILES, how.smooth_k, False, 448.0, 0.0
    to_attend = batch, heads, keys, size, call.is_bf16, how.is_causal, how.sm_scale, call.score_limit
    launch = launcher("90a", "qk_int8_sv_f8_attn")

    def run(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Any:
        space = q.new_empty(space_bytes // 2)  # torch parses keywords slowly
        stream, start, q_start = torch._C._cuda_getCurrentRawStream(device), space.data_ptr(), q.data_ptr()
        k_scale, channels = start + k_scale_at, start + channels_at
        _prepass.run(
            device, stream, q_start, *call.of_q, 0, k.data_ptr(), *call.of_k, v.data_ptr(), *call.of_v,
            0, 0, 0, 0, 0, start, k_scale, 7, 1, 4 * tiles, start, channels, *to_prepare,
        )  # fmt: skip
        output = torch.empty_like(q) if call.is_dense else q.new_empty(call.shape)
        lse = q.new_empty((batch, q_heads, queries), dtype=torch.float32) if how.return_lse else None
        launch(
            device, stream, q_start, *call.of_q, queries, output.data_ptr(), *strides,
            0 if lse is None else lse.data_ptr(), start, k_scale, channels, *to_attend,
        )  # fmt: skip
        return output, lse

    return run


def _with_upstreams_kernel(call: Call, how: Settings) -> Run:
    (batch, q_heads, queries, heads, keys, size, width), device = call.sizes, call.device
    module, mode, kernel = how.module, how.mode, KERNELS[how.module][how.mode]
    # How the kernel groups tokens under one scale.
    q_block, k_bits = (64, 7) if module == 90 else (128, 6)
    q_bits = 4 if module == 90 or (mode == "fp16+fp32" and width == 128) else 5
    q_part_bits, k_part_bits = (0, 1) if how.per_thread else (3, 3)
    q_scales = (-(-queries // q_block) * q_block >> q_bits) * (8 >> q_part_bits)
    k_scales = -(-keys >> k_bits) * (8 >> k_part_bits)
    # The FP16 kernel's step from token to token would wrap if they overlapped, as in an expanded view.
    is_ready = not call.is_bf16 and mode == "fp32" and size == width <= call.of_v[2]
    values = FP8 if module != 80 else UNTOUCHED if is_ready else HALVES
    v_peak = kernel.v_peak / keys if mode == "fp16" else kernel.v_peak
    planes = () if values != FP8 else (V_SCALE, V_MEAN) if how.smooth_v else (V_SCALE,)
    launch = launcher(module, kernel.with_v_mean if how.smooth_v else kernel.launcher)
    options = 1, int(how.is_causal), 3 if how.per_thread else 2, how.sm_scale, int(how.return_lse)

    def run(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Any:
        new = q.new_empty
        q8 = new((batch, q_heads, queries, width), dtype=torch.int8)
        k8 = new((batch, heads, keys, width), dtype=torch.int8)
        q_scale = new((batch, q_heads, q_scales), dtype=torch.float32)
        k_scale = new((batch, heads, k_scales), dtype=torch.float32)
        channels = new((PLANES + 6 * call.chunks, batch, heads, width), dtype=torch.float32)
        if values == FP8:
            v_out = new((batch, heads, width, -(-keys // 128) * 128), dtype=torch.float8_e4m3fn)
        elif values == HALVES:
            v_out = new((batch, heads, keys, width), dtype=torch.float16)
        else:
            v_out = v if how.by_head else v.transpose(1, 2)
        _prepass.run(
            device, torch._C._cuda_getCurrentRawStream(device), q.data_ptr(), *call.of_q, queries,
            k.data_ptr(), *call.of_k, v.data_ptr(), *call.of_v,
            q8.data_ptr(), q_scale.data_ptr(), q_bits, q_part_bits, q_scales,
            k8.data_ptr(), k_scale.data_ptr(), k_bits, k_part_bits, k_scales,
            v_out.data_ptr(), channels.data_ptr(), batch, size, call.chunks, call.is_bf16, values,
            how.smooth_k, how.smooth_v, v_peak, call.score_limit,
        )  # fmt: skip

        output = new((*call.shape[:3], width))
        heads_first = output if how.by_head else output.transpose(1, 2)
        lse = launch(q8, k8, v_out, heads_first, q_scale, k_scale, *[channels[n] for n in planes], *options)
        if values == HALVES:
            _undo_scale(heads_first, channels, how.smooth_v)
        if how.return_lse:
            lse = _natural_lse(lse, q if how.by_head else q.transpose(1, 2), channels[K_MEAN], how.sm_scale)
        return output, lse

    return run


@functools.cache
def launcher(module: object, name: str) -> Callable[..., Any]:
    compiled = importlib.import_module(f"._qattn_sm{module}", __package__)
    # The Windows fork's modules are empty, and register operators as they load.
    return getattr(compiled, name, None) or getattr(
        getattr(torch.ops, f"sageattention_qattn_sm{module}"), name
    )


def _readable(x: torch.Tensor) -> torch.Tensor:
    """Copies a view that 16-byte loads would fault on."""
    if (size := x.size(3)) % 8:
        return torch.nn.functional.pad(x, (0, -size % 8)).contiguous()
    return x if has_aligned_rows(x) and not x.data_ptr() % 16 else copied(x)


def has_aligned_rows(x: torch.Tensor) -> bool:
    """Whether each token's values follow one another, from a multiple of 16 bytes into the storage."""
    strides = x.stride()
    if len(strides) not in (3, 4) or strides[-1] != 1 or strides[0] % 8 or strides[1] % 8 or strides[-2] % 8:
        return False
    return is_compiling() or x.storage_offset() % 8 == 0


def copied(x: torch.Tensor) -> torch.Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _undo_scale(output: torch.Tensor, channels: torch.Tensor, smooth_v: bool) -> None:
    """Attention is linear in V. The FP8 kernels do this themselves."""
    grouped = output.unflatten(1, (channels.size(2), -1))
    scale, mean = channels[V_SCALE, :, :, None, None], channels[V_MEAN, :, :, None, None]
    torch.addcmul(mean, grouped, scale, out=grouped) if smooth_v else grouped.mul_(scale)
    if output.dtype == torch.float16:
        output.clamp_(-FP16_MAX, FP16_MAX)  # a mean of finite values is finite


def _natural_lse(lse: torch.Tensor, q: torch.Tensor, k_mean: torch.Tensor, sm_scale: float) -> torch.Tensor:
    """The kernels work in base 2, on K less its mean."""
    grouped = q.unflatten(1, (k_mean.size(1), -1))
    removed = (grouped * k_mean[:, :, None, None, : q.size(3)]).sum(4).flatten(1, 2)
    return lse.mul_(LN_2).add_(removed, alpha=sm_scale)


def _traced(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *settings: Any) -> Any:
    output, lse = _attend(q, k, v, *settings)
    return output, lse if settings[-1] else q.new_empty(0, dtype=torch.float32)


def _shapes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *settings: Any) -> Any:
    how, size = Settings._make(settings), q.size(3)
    rows = (q if how.by_head else q.transpose(1, 2)).shape[:3] if how.return_lse else 0
    padded = size + -size % 8 if _is_ours(how) else 64 if size <= 64 else 128
    return q.new_empty((*q.shape[:3], padded)), q.new_empty(rows, dtype=torch.float32)


_operator = torch.library.custom_op(
    "sageattention_prepass::attend",
    _traced,
    mutates_args=(),
    device_types="cuda",
    schema="(Tensor q, Tensor k, Tensor v, int module, str mode, bool per_thread, bool by_head, "
    "bool is_causal, float sm_scale, bool smooth_k, bool smooth_v, bool return_lse) -> (Tensor, Tensor)",
)
_operator.register_fake(_shapes)
