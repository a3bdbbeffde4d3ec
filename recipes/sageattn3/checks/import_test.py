"""CPU tensors must get as far as each launcher's own checks, and the guard must hand torch what it should."""

import warnings

import torch
from sageattn3 import api, sageattn3_blackwell


def refuses(words, call, *arguments):
    try:
        call(*arguments)
    except RuntimeError as error:
        if words not in str(error):
            raise
    else:
        raise SystemExit(f"{call.__name__} accepted a call that it must refuse with {words!r}")


x = torch.ones(1, 2, 128, 64, dtype=torch.bfloat16)
for quantise in (api.scale_and_quant_fp4, api.scale_and_quant_fp4_permute, api.scale_and_quant_fp4_transpose):
    refuses("must be on CUDA", quantise, x)

packed = (torch.ones(1, 2, 128, 32, dtype=torch.uint8),) * 2
correction = torch.ones(1, 2, 1, 128)
attend = api.blockscaled_fp4_attn
refuses("must be on CUDA", attend, packed, packed, packed, correction, 100)
if correction.flatten().tolist() != 2 * ([1] * 100 + [-torch.inf] * 28):
    raise SystemExit("the padding of 100 keys was not masked")
refuses("causal kernels", attend, packed, packed, packed, correction, 100, True)
refuses("must be padded", attend, packed, packed, packed, correction, 129)
refuses("delta_s must be", attend, packed, packed, packed, correction[:, :1], 100)

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    output = sageattn3_blackwell(*[x.float()] * 3, is_causal=True)
if not (torch.allclose(output, x.float()) and any("causal" in str(each.message) for each in caught)):
    raise SystemExit("a causal call did not go to torch's attention, with a warning")
