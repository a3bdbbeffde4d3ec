"""A flash-attn wheel beside torch's own FlashAttention backend, then inside transformers and diffusers.

Usage: python flash.py WHEEL. Prints lines of JSON, with times in microseconds, and exits with 1 on a wrong
result. It needs a GPU, and attention.py beside it. Models have random weights, so nothing is downloaded.
"""

import collections
import copy
import importlib
import importlib.util
import json
import sys
import tempfile
import traceback
import zipfile

import torch
from attention import kernels_of, sdpa, side_by_side
from torch.nn.attention import SDPBackend, sdpa_kernel

DEVICE = "cuda"
# Batch, query heads, key heads, queries, keys, head size, causal.
SHAPES = [
    (2, 8, 8, 4096, 4096, 40, False),  # Stable Diffusion 1.5
    (2, 10, 10, 4096, 4096, 64, False),  # SDXL
    (2, 16, 16, 4096, 4096, 72, False),  # PixArt
    (1, 24, 24, 4608, 4608, 128, False),  # FLUX
    (1, 12, 12, 32760, 32760, 128, False),  # Wan
    (1, 12, 12, 32760, 512, 128, False),
    (8, 16, 16, 2048, 2048, 64, True),
    (2, 32, 32, 4096, 4096, 96, True),  # Phi-3
    (2, 32, 8, 4096, 4096, 128, True),  # Llama
    (2, 16, 8, 4096, 4096, 256, True),  # Gemma
    (8, 32, 8, 1, 16384, 128, False),  # decoding
]
NEW_TOKENS = 16
CALLS = collections.Counter()


def report(**figures) -> bool:
    print(json.dumps(figures), flush=True)
    return figures.get("right", True)


def relative_l1(output, expected) -> float:
    return round(((output.float() - expected.float()).abs().sum() / expected.float().abs().sum()).item(), 5)


def one_shape(shape) -> bool:
    from flash_attn import flash_attn_func

    batch, heads, key_heads, queries, keys, size, causal = shape
    q = torch.randn(batch, queries, heads, size, device=DEVICE).bfloat16()
    k, v = torch.randn(2, batch, keys, key_heads, size, device=DEVICE).bfloat16()
    by_head = [x.transpose(1, 2) for x in (q, k, v)]
    calls = {
        "torch": lambda: sdpa(*by_head, is_causal=causal, enable_gqa=heads != key_heads),
        "wheel": lambda: flash_attn_func(q, k, v, causal=causal),
    }
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        error = relative_l1(calls["wheel"](), calls["torch"]().transpose(1, 2))
        times = side_by_side(calls)
        on_gpu = {name: round(sum(kernels_of(call).values()), 1) for name, call in calls.items()}
    speed = round(times["torch"] / times["wheel"], 3)
    return report(shape=shape, **times, speed=speed, on_gpu=on_gpu, relative_l1=error, right=error < 0.01)


def judged(name: str, exact, with_sdpa, with_wheel, **figures) -> bool:
    """In bf16 the wheel must be about as near to the float32 model as SDPA is, and must have been called."""
    errors = {"sdpa": relative_l1(with_sdpa, exact), "wheel": relative_l1(with_wheel, exact)}
    right = errors["wheel"] <= 1.5 * errors["sdpa"] and bool(CALLS)
    return report(model=name, relative_l1=errors, calls=CALLS, **figures, right=right)


def language_model(kind: str, settings: dict, padded: bool) -> bool:
    """Generates with the wheel. The references score the same tokens, as random weights have many ties."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 4, "vocab_size": 4096}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2}
    config = AutoConfig.for_model(kind, **sizes, **heads, **settings, pad_token_id=0)

    def model(attention, dtype):
        made = AutoModelForCausalLM.from_config(
            copy.deepcopy(config), attn_implementation=attention, dtype=dtype
        )
        return made.to(DEVICE).eval()

    wheel = model("flash_attention_2", torch.bfloat16)
    tokens = torch.randint(3, 4096, (3, 700), device=DEVICE)
    mask = torch.ones_like(tokens)
    if padded:
        mask[1, :123], mask[2, :601] = 0, 0
    generated = wheel.generate(
        input_ids=tokens * mask,
        attention_mask=mask,
        do_sample=False,
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        output_logits=True,
        return_dict_in_generate=True,
    )
    mask = torch.nn.functional.pad(mask, (0, NEW_TOKENS - 1), value=1)
    given = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    references = []
    for dtype in (torch.float32, torch.bfloat16):
        other = model("sdpa", dtype)
        other.load_state_dict(wheel.state_dict())
        references.append(other(generated.sequences[:, :-1], **given).logits[:, -NEW_TOKENS:])
    name = f"transformers {kind}, {'padded' if padded else 'unpadded'}"
    return judged(name, *references, torch.stack(generated.logits, 1))


def diffusion_model(backend: str) -> bool:
    from diffusers import WanTransformer3DModel, logging

    logging.set_verbosity_error()  # or each change of backend warns
    with torch.device(DEVICE):
        model = WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=4).eval()
        video, text, timestep = (
            torch.randn(2, 16, 5, 60, 104),
            torch.randn(2, 512, 4096),
            torch.tensor([500] * 2),
        )

    def step(attention):
        model.set_attention_backend(attention)
        return model(video, timestep, text).sample

    exact = step("native")
    model, video, text = model.bfloat16(), video.bfloat16(), text.bfloat16()
    outputs = step("native"), step(backend)
    times = side_by_side({"torch": lambda: step("_native_flash"), "wheel": lambda: step(backend)}, 0.2)
    return judged(f"diffusers Wan, {backend}", exact, *outputs, **times)


def count_calls() -> None:
    kernels = importlib.import_module("flash_attn_2_cuda")
    for name in ("fwd", "varlen_fwd", "fwd_kvcache"):

        def counted(*arguments, name=name, call=getattr(kernels, name)):  # noqa: B008
            CALLS[name] += 1
            return call(*arguments)

        setattr(kernels, name, counted)


def attempt(part, *arguments) -> bool:
    """One part's exception does not cost the others' results."""
    CALLS.clear()
    torch.manual_seed(0)
    try:
        with torch.no_grad():
            return part(*arguments)
    except Exception as error:
        traceback.print_exc(limit=-3)
        return report(part=part.__name__, arguments=arguments, error=repr(error)[:300], right=False)


def main(folder: str, wheel: str) -> int:
    if not torch.cuda.is_available():
        sys.exit("error: this benchmark needs a GPU.")
    zipfile.ZipFile(wheel).extractall(folder)
    sys.path.insert(0, folder)
    report(gpu=torch.cuda.get_device_name(), torch=torch.__version__)
    results = [attempt(one_shape, shape) for shape in SHAPES]
    count_calls()
    parts = {
        "transformers": [
            (language_model, "llama", {"head_dim": 128}, False),
            (language_model, "llama", {"head_dim": 128}, True),
            (language_model, "mistral", {"head_dim": 64, "sliding_window": 256}, True),
            (language_model, "gemma", {"head_dim": 256}, True),
        ],
        "diffusers": [(diffusion_model, "flash"), (diffusion_model, "flash_varlen")],
    }
    for library, runs in parts.items():
        if importlib.util.find_spec(library):
            results += [attempt(*run) for run in runs]
        else:
            report(not_run=f"{library} is not installed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        sys.exit(main(scratch, *sys.argv[1:]))
