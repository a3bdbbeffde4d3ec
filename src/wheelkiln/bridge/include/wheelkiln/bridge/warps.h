// ATen's spellings of the warp's intrinsics.
#pragma once

#include <wheelkiln/bridge/floats.h>

__device__ __forceinline__ unsigned ACTIVE_MASK() { return __activemask(); }
__device__ __forceinline__ void WARP_SYNC(unsigned mask = ~0u) { __syncwarp(mask); }
__device__ __forceinline__ unsigned WARP_BALLOT(int predicate, unsigned mask = ~0u) {
  return __ballot_sync(mask, predicate);
}

// A 16-bit float travels as a float, which holds it exactly.
#define WHEELKILN_SHUFFLE(name, intrinsic, Lane)                                                                  \
  template <class T>                                                                                              \
  __device__ __forceinline__ T name(T value, Lane lane, int width = 32, unsigned mask = ~0u) {                    \
    using Plain = std::conditional_t<std::is_same_v<T, c10::Half> || std::is_same_v<T, c10::BFloat16>, float, T>; \
    return intrinsic(mask, static_cast<Plain>(value), lane, width);                                               \
  }
WHEELKILN_SHUFFLE(WARP_SHFL, __shfl_sync, int)
WHEELKILN_SHUFFLE(WARP_SHFL_XOR, __shfl_xor_sync, int)
WHEELKILN_SHUFFLE(WARP_SHFL_UP, __shfl_up_sync, unsigned)
WHEELKILN_SHUFFLE(WARP_SHFL_DOWN, __shfl_down_sync, unsigned)
#undef WHEELKILN_SHUFFLE
