"""For `wheelkiln doctor`: `sageattn3_blackwell` on each kind of GPU, against float32 attention."""

# On normal random input, an emulation of its FP4 arithmetic gives 0.982 and 0.19.
LOWEST_COSINE = 0.97
HIGHEST_RELATIVE_L1 = 0.24


def check(sms, gpus):
    for sm, cosine, error in measure(sms) if sms else ():
        passed = cosine >= LOWEST_COSINE and error <= HIGHEST_RELATIVE_L1  # NaN fails both
        figures = f"cosine {cosine:.3f}, relative L1 {error:.2f} against float32"
        yield passed, f"SageAttention 3 computes {'right' if passed else 'wrong'} on sm{sm}: {figures}."


def measure(sms):
    import torch
    from sageattn3 import sageattn3_blackwell

    devices = {}
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        devices[major * 10 + minor] = index
    for sm in sorted(devices.keys() & set(sms)):
        torch.cuda.set_device(devices[sm])
        torch.manual_seed(0)
        q, k, v = (torch.randn(1, 4, 1024, 128, device="cuda", dtype=torch.float16) for _ in range(3))
        expected = ((q.float() @ k.float().transpose(-1, -2) / 128**0.5).softmax(-1) @ v.float()).flatten()
        got = sageattn3_blackwell(q, k, v).float().flatten()
        cosine = torch.nn.functional.cosine_similarity(got, expected, dim=0).item()
        yield sm, cosine, ((got - expected).abs().sum() / expected.abs().sum()).item()
