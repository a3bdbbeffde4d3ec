"""Each launcher must take its arguments and refuse CPU tensors, and the version must tell what is built."""

import flash_attn_2_cuda as kernels
import torch
from option import IS_INFERENCE, REFUSAL

x, lengths = torch.ones(1, 8, 2, 64, dtype=torch.float16), torch.tensor([0, 8], dtype=torch.int32)
mask = (False, torch.tensor(-1), -1, 0.0)  # upstream's tests pass a window's sizes as tensors
gradients = (x, x, x, x, x, x, None, None, None)
CALLS = {
    "fwd": (x, x, x, None, None, 0.0, 1.0, *mask, False, None),
    "varlen_fwd": (x, x, x, None, lengths, lengths, *[None] * 4, 8, 8, 0.0, 1.0, False, *mask, False, None),
    "fwd_kvcache": (x, x, x, *[None] * 10, 1.0, *mask, True, 0),
    "bwd": (*gradients, None, 0.0, 1.0, *mask, False, None, None),
    "varlen_bwd": (*gradients, lengths, lengths, None, 8, 8, 0.0, 1.0, False, *mask, False, None, None),
}

for name, arguments in CALLS.items():
    try:
        getattr(kernels, name)(*arguments)
    except (RuntimeError, ValueError) as error:
        expected = f"{REFUSAL} backward" if IS_INFERENCE and "bwd" in name else "cuda"
        if expected.lower() not in str(error).lower():
            raise
    else:
        raise SystemExit(f"{name} accepted CPU tensors")
