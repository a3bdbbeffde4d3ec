// ATen's loop over a grid. It has a header of its own because many sources define the same names.
#pragma once

#include <wheelkiln/bridge/error.h>

#define CUDA_KERNEL_LOOP_TYPE(i, count, Index)                                                   \
  std::int64_t wheelkiln_##i = static_cast<std::int64_t>(blockIdx.x) * blockDim.x + threadIdx.x; \
  for (Index i = static_cast<Index>(wheelkiln_##i); wheelkiln_##i < (count);                     \
       wheelkiln_##i += blockDim.x * gridDim.x, i = static_cast<Index>(wheelkiln_##i))
#define CUDA_KERNEL_LOOP(i, count) CUDA_KERNEL_LOOP_TYPE(i, count, int)

namespace at::cuda::detail {
WHEELKILN_PRIVATE {

constexpr int CUDA_NUM_THREADS = 1024;

inline int GET_BLOCKS(std::int64_t count, std::int64_t threads = CUDA_NUM_THREADS) {
  TORCH_CHECK(count > 0, "CUDA kernel launch blocks must be positive, but got N=", count);
  const std::int64_t blocks = (count - 1) / threads + 1;
  TORCH_CHECK(blocks <= INT_MAX, "Can't schedule too many blocks on CUDA device");
  return static_cast<int>(blocks);
}

}  // WHEELKILN_PRIVATE
}  // namespace at::cuda::detail
