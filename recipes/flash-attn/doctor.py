"""For `wheelkiln doctor`: `flash_attn_func` on each kind of GPU, against float32 attention."""

HIGHEST_RELATIVE_L1 = 0.002  # rounding to fp16 alone gives a tenth of that


def check(sms, gpus):
    for sm, error in measure(sms) if sms else ():
        passed = error <= HIGHEST_RELATIVE_L1  # NaN fails
        verdict = "right" if passed else "wrong"
        yield passed, f"flash-attn computes {verdict} on sm{sm}: relative L1 {error:.4f} against float32."


def measure(sms):
    import torch
    from flash_attn import flash_attn_func

    devices = {}
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        devices[major * 10 + minor] = index
    for sm in sorted(devices.keys() & set(sms)):
        torch.cuda.set_device(devices[sm])
        torch.manual_seed(0)
        q, k, v = (torch.randn(1, 4, 1024, 128, device="cuda", dtype=torch.float16) for _ in range(3))
        got = flash_attn_func(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2).float()
        expected = (q.float() @ k.float().transpose(-1, -2) / 128**0.5).softmax(-1) @ v.float()
        yield sm, ((got - expected).abs().sum() / expected.abs().sum()).item()
