"""The requirements by which a wheel could make an installer replace the user's torch."""

import re

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from wheelkiln.model import compat

# torch, the packages that pin it, and those that it pins.
MOVES_TORCH = re.compile(
    r"torch(vision|audio)?|xformers|cuda-toolkit|nvidia-(cublas|cuda-(cupti|nvrtc|runtime)|cudnn|cufft|cufile"
    r"|curand|cusolver|cusparse(lt)?|nccl|nvjitlink|nvshmem|nvtx)(-cu\d+)?"
)
# The extra in which a wheel of ours keeps those that its project declared. Its tests get them.
TORCH_EXTRA = "with-torch"


def goes_with_torch(requirement: Requirement) -> bool:
    """An installer that is asked for it may replace the user's torch, or what that torch pins."""
    name = canonicalize_name(requirement.name)
    return bool(MOVES_TORCH.fullmatch(name)) or name in compat.release_of_torch(compat.newest_torch()).pins
