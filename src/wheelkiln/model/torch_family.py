"""The requirements by which a wheel could make an installer replace the user's torch."""

import re

# torch, the packages that pin it, and those that it pins.
MOVES_TORCH = re.compile(
    r"torch(vision|audio)?|xformers|cuda-toolkit|nvidia-(cu|nccl|nvjitlink|nvshmem|nvtx).*"
)
# The extra in which a wheel of ours keeps those that its project declared. Its tests get them.
TORCH_EXTRA = "with-torch"
