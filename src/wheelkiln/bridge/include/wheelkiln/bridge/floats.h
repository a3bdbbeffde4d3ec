// The 16-bit floats, with torch's rounding and promotion, and the 8-bit ones as storage.
#pragma once

#include <wheelkiln/bridge/base.h>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace wheelkiln::bridge {

// For host code. They round to nearest, ties to even, as the device intrinsics do.
std::uint16_t float_to_half(float value);
std::uint16_t float_to_bfloat16(float value);
float half_to_float(std::uint16_t bits);
float bfloat16_to_float(std::uint16_t bits);

}  // namespace wheelkiln::bridge

namespace c10 {
WHEELKILN_PRIVATE {

struct alignas(2) Half {
  struct from_bits_t {};
  C10_HOST_DEVICE static constexpr from_bits_t from_bits() { return {}; }

  Half() = default;
  C10_HOST_DEVICE constexpr Half(std::uint16_t bits, from_bits_t) : x(bits) {}
#ifdef __CUDA_ARCH__
  C10_HOST_DEVICE Half(float value) : x(__half_as_ushort(__float2half(value))) {}
  C10_HOST_DEVICE operator float() const { return __half2float(__ushort_as_half(x)); }
#else
  C10_HOST_DEVICE Half(float value) : x(wheelkiln::bridge::float_to_half(value)) {}
  C10_HOST_DEVICE operator float() const { return wheelkiln::bridge::half_to_float(x); }
#endif
#ifdef __CUDACC__
  C10_HOST_DEVICE Half(const __half& value) : x(static_cast<__half_raw>(value).x) {}
  C10_HOST_DEVICE operator __half() const { return __half_raw{x}; }
#endif

  std::uint16_t x;
};

struct alignas(2) BFloat16 {
  struct from_bits_t {};
  C10_HOST_DEVICE static constexpr from_bits_t from_bits() { return {}; }

  BFloat16() = default;
  C10_HOST_DEVICE constexpr BFloat16(std::uint16_t bits, from_bits_t) : x(bits) {}
#ifdef __CUDA_ARCH__
  C10_HOST_DEVICE BFloat16(float value) : x(__bfloat16_as_ushort(__float2bfloat16(value))) {}
  C10_HOST_DEVICE operator float() const { return __bfloat162float(__ushort_as_bfloat16(x)); }
#else
  C10_HOST_DEVICE BFloat16(float value) : x(wheelkiln::bridge::float_to_bfloat16(value)) {}
  C10_HOST_DEVICE operator float() const { return wheelkiln::bridge::bfloat16_to_float(x); }
#endif
#ifdef __CUDACC__
  C10_HOST_DEVICE BFloat16(const __nv_bfloat16& value) : x(static_cast<__nv_bfloat16_raw>(value).x) {}
  C10_HOST_DEVICE explicit operator __nv_bfloat16() const { return __nv_bfloat16_raw{x}; }
#endif

  std::uint16_t x;
};

// Both operands are converted to Result, and the answer is rounded to it.
#define WHEELKILN_BINARY(Result, Math, Left, op, Right)                      \
  C10_HOST_DEVICE inline Result operator op(Left left, Right right) {        \
    return static_cast<Math>(static_cast<Result>(static_cast<Math>(left)))   \
        op static_cast<Math>(static_cast<Result>(static_cast<Math>(right))); \
  }

// As in torch: beside an integer a 16-bit float stays itself, and beside a wider float it widens.
#define WHEELKILN_OPERATOR(Type, op, assign)                                                                   \
  WHEELKILN_BINARY(Type, float, Type, op, Type)                                                                \
  WHEELKILN_BINARY(Type, float, Type, op, int)                                                                 \
  WHEELKILN_BINARY(Type, float, int, op, Type)                                                                 \
  WHEELKILN_BINARY(Type, float, Type, op, std::int64_t)                                                        \
  WHEELKILN_BINARY(Type, float, std::int64_t, op, Type)                                                        \
  WHEELKILN_BINARY(float, float, Type, op, float)                                                              \
  WHEELKILN_BINARY(float, float, float, op, Type)                                                              \
  WHEELKILN_BINARY(double, double, Type, op, double)                                                           \
  WHEELKILN_BINARY(double, double, double, op, Type)                                                           \
  C10_HOST_DEVICE inline Type& operator assign(Type& left, const Type& right) { return left = left op right; } \
  C10_HOST_DEVICE inline float& operator assign(float& left, const Type& right) { return left = left op right; }

#define WHEELKILN_ARITHMETIC(Type) \
  WHEELKILN_OPERATOR(Type, +, +=)  \
  WHEELKILN_OPERATOR(Type, -, -=)  \
  WHEELKILN_OPERATOR(Type, *, *=)  \
  WHEELKILN_OPERATOR(Type, /, /=)  \
  C10_HOST_DEVICE inline Type operator-(Type value) { return -static_cast<float>(value); }

WHEELKILN_ARITHMETIC(Half)
WHEELKILN_ARITHMETIC(BFloat16)

#undef WHEELKILN_ARITHMETIC
#undef WHEELKILN_OPERATOR
#undef WHEELKILN_BINARY

#ifdef __CUDACC__
__device__ inline Half __ldg(const Half* from) { return ::__ldg(reinterpret_cast<const __half*>(from)); }
__device__ inline BFloat16 __ldg(const BFloat16* from) { return {::__ldg(&from->x), BFloat16::from_bits()}; }
#endif

// No conversions: kernels cast pointers to CUDA's own FP8 types, whose overflow rules differ from torch's.
struct Float8_e4m3fn {
  std::uint8_t x;
};
struct Float8_e5m2 {
  std::uint8_t x;
};

}  // WHEELKILN_PRIVATE
}  // namespace c10

namespace wheelkiln::bridge {

// The limits of an IEEE-style 16-bit float follow from how many of its bits are mantissa.
template <class T, int mantissa>
struct FloatLimits {
  static constexpr bool is_specialized = true, is_signed = true, is_integer = false, is_exact = false;
  static constexpr bool has_infinity = true, has_quiet_NaN = true;
  static constexpr int radix = 2, digits = mantissa + 1;

  C10_HOST_DEVICE static constexpr T infinity() { return of(top); }
  C10_HOST_DEVICE static constexpr T quiet_NaN() { return of(top | one / 2); }
  C10_HOST_DEVICE static constexpr T(max)() { return of(top - 1); }
  C10_HOST_DEVICE static constexpr T lowest() { return of(0x8000 | (top - 1)); }
  C10_HOST_DEVICE static constexpr T(min)() { return of(one); }
  C10_HOST_DEVICE static constexpr T denorm_min() { return of(1); }
  C10_HOST_DEVICE static constexpr T epsilon() { return of((top / one / 2 - mantissa) * one); }

 private:
  static constexpr int one = 1 << mantissa;  // one step of the exponent
  static constexpr int top = 0x8000 - one;   // every exponent bit
  C10_HOST_DEVICE static constexpr T of(int bits) { return T(static_cast<std::uint16_t>(bits), T::from_bits()); }
};

}  // namespace wheelkiln::bridge

namespace std {
template <>
class numeric_limits<c10::Half> : public wheelkiln::bridge::FloatLimits<c10::Half, 10> {};
template <>
class numeric_limits<c10::BFloat16> : public wheelkiln::bridge::FloatLimits<c10::BFloat16, 7> {};
}  // namespace std
