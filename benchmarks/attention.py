"""`sageattn` beside torch's SDPA on the shapes of real models, on this machine's GPU.

Usage: python attention.py WHEEL [NAME=WHEEL]... Prints lines of JSON, with times in microseconds.
Further wheels of Sage are timed in the same turns, and so is comfy-kitchen if it is installed.
With diffusers installed, it also times a step of Wan 1.3B with random weights.
"""

import importlib
import importlib.util
import json
import random
import statistics
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import torch

# Batch, heads, queries, keys, head size.
SHAPES = [
    (2, 20, 1024, 1024, 64),
    (1, 24, 2048, 2048, 128),
    (2, 10, 4096, 4096, 64),
    (1, 24, 4608, 4608, 128),
    (1, 32, 8192, 8192, 128),
    (1, 12, 32760, 512, 128),
    (1, 12, 32760, 32760, 128),
    (1, 40, 75600, 75600, 128),
]
WAN_FRAMES = (1, 5, 21)  # each of 1,560 tokens
BOUND_FROM = 4096  # tokens; below that, the host's time would hide the bound
ROUNDS = 7
sdpa = torch.nn.functional.scaled_dot_product_attention


def seconds(call, count: int) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(count):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / count


def side_by_side(calls: dict, turn: float = 0.05) -> dict[str, float]:
    """In shuffled turns. A GPU's clock follows the load of the last moments, so each turn first warms up."""
    counts = {name: round(turn / min(seconds(call, 1) for _ in range(2))) for name, call in calls.items()}
    times, seeded = {name: [] for name in calls}, random.Random(0)
    for _ in range(ROUNDS if min(counts.values()) else 3):
        for name in seeded.sample(sorted(calls), len(calls)):
            if counts[name]:
                seconds(calls[name], counts[name])
            times[name].append(seconds(calls[name], counts[name] or 1))
    return {name: round(statistics.median(each) * 1e6, 1) for name, each in times.items()}


def kernels_of(call) -> dict[str, float]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as trace:
        seconds(call, 2)
    events = (event for event in trace.key_averages() if event.device_time_total)
    return {
        e.key.split("<")[0].split("::")[-1].split()[-1]: round(e.device_time_total / 2, 1) for e in events
    }


def peak_bytes(call) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def two_pass_bound(sage, q, k, v):
    """Upstream's Hopper kernel, after two copies that move as many bytes as two passes over the data must.

    The first pass reads K and V. The second reads Q, K and V, and writes a byte for each value.
    """
    tiles = {"BLKQ": 64, "WARPQ": 16, "BLKK": 128, "WARPK": 128}
    q8, q_scale, k8, k_scale = sage.core.per_thread_int8_triton(q, k, tensor_layout="NHD", **tiles)
    v8, v_scale, _ = sage.core.per_channel_fp8(v, tensor_layout="NHD", smooth_v=False)
    traffic = 4 * k.numel(), 3 * (q.numel() + 2 * k.numel())
    copies = [q.new_empty((2, size // 2), dtype=torch.uint8).unbind() for size in traffic]
    launch = sage._cuda.launcher(90, "qk_int8_sv_f8_accum_f32_fuse_v_scale_attn_inst_buf")
    arguments = q8, k8, v8, torch.empty_like(q), q_scale, k_scale, v_scale, 0, 0, 3, q.size(3) ** -0.5, 0

    def call():
        for source, target in copies:
            target.copy_(source)
        launch(*arguments)

    return call


def calls_on(shape: tuple[int, ...], sage, others: dict) -> dict:
    batch, heads, queries, keys, size = shape
    q, k, v = (torch.randn(batch, n, heads, size, device="cuda").bfloat16() for n in (queries, keys, keys))
    by_head = [x.transpose(1, 2) for x in (q, k, v)]

    def unrouted():
        sage._routing.ENABLED = False
        sage.sageattn(q, k, v, "NHD")
        sage._routing.ENABLED = True

    calls = {
        "sdpa": lambda: sdpa(*by_head),
        "sageattn": lambda: sage.sageattn(*by_head),
        "sdpa, NHD": lambda: sdpa(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2),
        "sageattn, NHD": lambda: sage.sageattn(q, k, v, "NHD"),
        "unrouted": unrouted,
    }
    if torch.cuda.get_device_capability() == (9, 0) and queries == keys >= BOUND_FROM:
        calls["by name"] = lambda: sage.sageattn_qk_int8_pv_fp8_cuda_sm90(q, k, v, "NHD")
        calls["bound"] = two_pass_bound(sage, q, k, v)
    calls |= {name: lambda other=other: other.sageattn(q, k, v, "NHD") for name, other in others.items()}
    if importlib.util.find_spec("comfy_kitchen"):
        import comfy_kitchen

        calls["comfy-kitchen"] = lambda: comfy_kitchen.int8_attention(*by_head)
    return calls


def wan_steps(sage) -> None:
    from diffusers import WanTransformer3DModel

    def with_sage(query, key, value, attn_mask=None, **options):
        return sage.sageattn(query, key, value, attn_mask=attn_mask, **options)

    with torch.device("cuda"), torch.no_grad():
        model = WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=30).bfloat16()
        text, timestep = torch.randn(1, 512, 4096).bfloat16(), torch.tensor([500])
        latents = [torch.randn(1, 16, frames, 60, 104).bfloat16() for frames in WAN_FRAMES]
    for video in latents:

        def step(attend, video=video):
            torch.nn.functional.scaled_dot_product_attention = attend
            with torch.no_grad():
                model(video, timestep, text)

        times = side_by_side({"sdpa": lambda: step(sdpa), "sageattn": lambda: step(with_sage)}, 0.4)
        print(json.dumps({"wan_tokens": video.size(2) * 1560, **times}), flush=True)


def load(wheel: str, folder: Path, name: str):
    """Under a name of its own, so that several can be timed in one process."""
    zipfile.ZipFile(wheel).extractall(folder / name)
    (folder / name / "sageattention").rename(folder / name / name)
    sys.path.insert(0, str(folder / name))
    return importlib.import_module(name)


def main(folder: Path, wheel: str, *named: str) -> None:
    if not torch.cuda.is_available():
        sys.exit("error: this benchmark needs a GPU.")
    pairs = (argument.split("=", 1) for argument in named)
    others = {name: load(other, folder, f"sage_{name}") for name, other in pairs}
    sage = load(wheel, folder, "sage")
    print(json.dumps({"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}))
    print(json.dumps({"host": side_by_side(calls_on((1, 1, 16, 16, 128), sage, others))}))
    for shape in SHAPES:
        calls = calls_on(shape, sage, others)
        memory = round(peak_bytes(calls["unrouted"]) / peak_bytes(calls["sdpa"]), 2)
        figures = {"shape": shape, **side_by_side(calls), "memory": memory}
        print(json.dumps({**figures, "profile": kernels_of(calls["unrouted"])}), flush=True)
    if importlib.util.find_spec("diffusers"):
        wan_steps(sage)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])
