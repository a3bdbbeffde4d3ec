// c10::complex, on the host and in kernels.
#pragma once

#include <wheelkiln/bridge/base.h>

namespace c10 {
WHEELKILN_PRIVATE {

template <class T>
struct alignas(2 * sizeof(T)) complex {
  static_assert(std::is_floating_point_v<T>, WHEELKILN_MISSING("c10::complex of a 16-bit float"));
  using value_type = T;

  constexpr complex() = default;
  C10_HOST_DEVICE constexpr complex(const T& re, const T& im = T()) : real_(re), imag_(im) {}
  template <class U, std::enable_if_t<(sizeof(U) < sizeof(T)), int> = 0>
  C10_HOST_DEVICE constexpr complex(const complex<U>& other) : real_(other.real_), imag_(other.imag_) {}
  template <class U, std::enable_if_t<(sizeof(U) > sizeof(T)), int> = 0>
  C10_HOST_DEVICE explicit constexpr complex(const complex<U>& other)
      : real_(static_cast<T>(other.real_)), imag_(static_cast<T>(other.imag_)) {}
  template <class U>
  explicit constexpr complex(const std::complex<U>& other)
      : real_(static_cast<T>(other.real())), imag_(static_cast<T>(other.imag())) {}
  template <class U>
  explicit constexpr operator std::complex<U>() const {
    return {static_cast<U>(real_), static_cast<U>(imag_)};
  }
  C10_HOST_DEVICE explicit constexpr operator bool() const { return real_ != 0 || imag_ != 0; }

  C10_HOST_DEVICE constexpr T real() const { return real_; }
  C10_HOST_DEVICE constexpr T imag() const { return imag_; }
  C10_HOST_DEVICE constexpr void real(T value) { real_ = value; }
  C10_HOST_DEVICE constexpr void imag(T value) { imag_ = value; }

  C10_HOST_DEVICE constexpr complex& operator+=(T other) { return real_ += other, *this; }
  C10_HOST_DEVICE constexpr complex& operator-=(T other) { return real_ -= other, *this; }
  C10_HOST_DEVICE constexpr complex& operator*=(T other) { return *this = {real_ * other, imag_ * other}; }
  C10_HOST_DEVICE constexpr complex& operator/=(T other) { return *this = {real_ / other, imag_ / other}; }
  C10_HOST_DEVICE constexpr complex& operator+=(complex z) { return *this = {real_ + z.real_, imag_ + z.imag_}; }
  C10_HOST_DEVICE constexpr complex& operator-=(complex z) { return *this = {real_ - z.real_, imag_ - z.imag_}; }
  C10_HOST_DEVICE constexpr complex& operator*=(complex z) {
    return *this = {real_ * z.real_ - imag_ * z.imag_, real_ * z.imag_ + imag_ * z.real_};
  }

  // Smith's method, as in torch: the square of the divisor, which could overflow, is never formed.
  C10_HOST_DEVICE constexpr complex& operator/=(complex z) {
    const T width = z.real_ < 0 ? -z.real_ : z.real_, height = z.imag_ < 0 ? -z.imag_ : z.imag_;
    if (width == 0 && height == 0) return *this /= T(0);
    const bool is_wide = width >= height;
    const T slope = is_wide ? z.imag_ / z.real_ : z.real_ / z.imag_;
    *this = is_wide ? complex(real_ + imag_ * slope, imag_ - real_ * slope)
                    : complex(real_ * slope + imag_, imag_ * slope - real_);
    return *this *= T(1) / (is_wide ? z.real_ + z.imag_ * slope : z.imag_ + z.real_ * slope);
  }

  T real_ = 0, imag_ = 0;
};

// `Real` is a number that goes with complex<T>: T itself, or any integer.
#define WHEELKILN_WITH_REAL \
  template <class T, class Real, std::enable_if_t<std::is_same_v<Real, T> || std::is_integral_v<Real>, int> = 0>
#define WHEELKILN_COMPLEX_OPERATOR(op, assign, real_on_the_left)                                             \
  template <class T>                                                                                         \
  C10_HOST_DEVICE constexpr complex<T> operator op(complex<T> left, const complex<T>& right) {               \
    return left assign right;                                                                                \
  }                                                                                                          \
  WHEELKILN_WITH_REAL C10_HOST_DEVICE constexpr complex<T> operator op(complex<T> left, const Real& right) { \
    return left assign static_cast<T>(right);                                                                \
  }                                                                                                          \
  WHEELKILN_WITH_REAL C10_HOST_DEVICE constexpr complex<T> operator op(const Real& number, complex<T> z) {   \
    const T x = static_cast<T>(number);                                                                      \
    return real_on_the_left;                                                                                 \
  }
WHEELKILN_COMPLEX_OPERATOR(+, +=, z += x)
WHEELKILN_COMPLEX_OPERATOR(-, -=, complex<T>(x - z.real_, -z.imag_))
WHEELKILN_COMPLEX_OPERATOR(*, *=, z *= x)
WHEELKILN_COMPLEX_OPERATOR(/, /=, complex<T>(x) /= z)
#undef WHEELKILN_COMPLEX_OPERATOR
#undef WHEELKILN_WITH_REAL

template <class T>
C10_HOST_DEVICE constexpr complex<T> operator-(const complex<T>& z) {
  return {-z.real_, -z.imag_};
}

template <class T>
C10_HOST_DEVICE constexpr bool operator==(const complex<T>& left, const complex<T>& right) {
  return left.real_ == right.real_ && left.imag_ == right.imag_;
}

template <class T>
C10_HOST_DEVICE constexpr bool operator!=(const complex<T>& left, const complex<T>& right) {
  return !(left == right);
}

template <class T>
struct scalar_value_type {
  using type = T;
};

template <class T>
struct scalar_value_type<complex<T>> {
  using type = T;
};

template <class T>
struct scalar_value_type<std::complex<T>> {
  using type = T;
};

template <class T>
struct is_complex : std::bool_constant<!std::is_same_v<typename scalar_value_type<T>::type, T>> {};

}  // WHEELKILN_PRIVATE
}  // namespace c10

// torch puts these into std too, and sources call them there.
namespace std {

template <class T>
C10_HOST_DEVICE constexpr T real(const c10::complex<T>& z) {
  return z.real_;
}

template <class T>
C10_HOST_DEVICE constexpr T imag(const c10::complex<T>& z) {
  return z.imag_;
}

template <class T>
C10_HOST_DEVICE constexpr c10::complex<T> conj(const c10::complex<T>& z) {
  return {z.real_, -z.imag_};
}

template <class T>
C10_HOST_DEVICE constexpr T norm(const c10::complex<T>& z) {
  return z.real_ * z.real_ + z.imag_ * z.imag_;
}

template <class T>
C10_HOST_DEVICE T abs(const c10::complex<T>& z) {
  return std::hypot(z.real_, z.imag_);
}

}  // namespace std
