// gpuAtomicAdd and its relatives, for every dtype.
#pragma once

#include <wheelkiln/bridge/scalar_type.h>

namespace wheelkiln::bridge {

// Replaces a value with `change` of it, and returns the old one. A small value is swapped with its whole word.
template <class T, class Change>
__device__ T atomically(T* address, Change change) {
  using Word = std::conditional_t<sizeof(T) == 8, unsigned long long, unsigned>;
  const unsigned bytes_in = reinterpret_cast<std::uintptr_t>(address) % sizeof(Word);
  Word* const word = reinterpret_cast<Word*>(reinterpret_cast<char*>(address) - bytes_in);
  const Word mask = ~Word{0} >> 8 * (sizeof(Word) - sizeof(T)) << 8 * bytes_in;
  for (Word expected = *word;;) {
    Word bits = expected >> 8 * bytes_in;
    T old;
    memcpy(&old, &bits, sizeof(T));
    const T changed = change(old);
    memcpy(&bits, &changed, sizeof(T));
    const Word found = atomicCAS(word, expected, (expected & ~mask) | (bits << 8 * bytes_in & mask));
    if (found == expected) return old;
    expected = found;
  }
}

template <class T>
struct Same {
  using type = T;
};

// So that the address alone decides the type, and `gpuAtomicAdd(floats, 1)` compiles.
template <class T>
using Value = typename Same<T>::type;

}  // namespace wheelkiln::bridge

template <class T>
__device__ inline T gpuAtomicAdd(T* address, wheelkiln::bridge::Value<T> value) {
  if constexpr (c10::is_complex<T>::value) {
    return {gpuAtomicAdd(&address->real_, value.real_), gpuAtomicAdd(&address->imag_, value.imag_)};
  } else if constexpr (std::is_same_v<T, at::Half>) {
    return atomicAdd(reinterpret_cast<__half*>(address), static_cast<__half>(value));
  } else if constexpr (std::is_integral_v<T> && sizeof(T) == 8) {
    return static_cast<T>(
        atomicAdd(reinterpret_cast<unsigned long long*>(address), static_cast<unsigned long long>(value)));
  } else if constexpr (sizeof(T) >= 4) {
    return atomicAdd(address, value);
  } else {
    return wheelkiln::bridge::atomically(address, [value](T old) { return static_cast<T>(old + value); });
  }
}

template <class T>
__device__ inline void gpuAtomicAddNoReturn(T* address, wheelkiln::bridge::Value<T> value) {
  gpuAtomicAdd(address, value);
}

template <class T>
__device__ inline T gpuAtomicMul(T* address, wheelkiln::bridge::Value<T> value) {
  return wheelkiln::bridge::atomically(address, [value](T old) { return static_cast<T>(old * value); });
}

// As in torch, a NaN on either side wins.
template <class T>
__device__ inline T gpuAtomicMax(T* address, wheelkiln::bridge::Value<T> value) {
  return wheelkiln::bridge::atomically(address, [value](T old) { return old < value || value != value ? value : old; });
}

template <class T>
__device__ inline T gpuAtomicMin(T* address, wheelkiln::bridge::Value<T> value) {
  return wheelkiln::bridge::atomically(address, [value](T old) { return value < old || value != value ? value : old; });
}

// The types that CUDA's own atomicAdd lacks.
#define WHEELKILN_ATOMIC_ADD(T) \
  __device__ inline T atomicAdd(T* address, T value) { return gpuAtomicAdd(address, value); }
WHEELKILN_ATOMIC_ADD(at::Half)
WHEELKILN_ATOMIC_ADD(at::BFloat16)
WHEELKILN_ATOMIC_ADD(bool)
WHEELKILN_ATOMIC_ADD(std::uint8_t)
WHEELKILN_ATOMIC_ADD(std::int8_t)
WHEELKILN_ATOMIC_ADD(std::int16_t)
WHEELKILN_ATOMIC_ADD(std::int64_t)
#undef WHEELKILN_ATOMIC_ADD

namespace at::native {
WHEELKILN_PRIVATE {

template <class T, class Index>
__device__ inline void fastAtomicAdd(T* tensor, Index index, Index /* numel */, T value, bool /* in pairs */) {
  gpuAtomicAdd(tensor + index, value);
}

}  // WHEELKILN_PRIVATE
}  // namespace at::native
