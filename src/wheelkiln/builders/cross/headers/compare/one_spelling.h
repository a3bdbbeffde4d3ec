// Only for comparing two platforms' preprocessed text. These macros mean the same on every platform, and each
// compiler or C library spells them its own way. Any other macro that differs counts as a difference.
#include <errno.h>
#include <fenv.h>
#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>

#undef INT8_MAX
#define INT8_MAX 127
#undef INT8_MIN
#define INT8_MIN (-INT8_MAX - 1)
#undef UINT8_MAX
#define UINT8_MAX 255
#undef INT16_MAX
#define INT16_MAX 32767
#undef INT16_MIN
#define INT16_MIN (-INT16_MAX - 1)
#undef UINT16_MAX
#define UINT16_MAX 65535
#undef INT32_MAX
#define INT32_MAX 2147483647
#undef INT32_MIN
#define INT32_MIN (-INT32_MAX - 1)
#undef UINT32_MAX
#define UINT32_MAX 4294967295U
#undef INT64_MAX
#define INT64_MAX 9223372036854775807LL
#undef INT64_MIN
#define INT64_MIN (-INT64_MAX - 1)
#undef UINT64_MAX
#define UINT64_MAX 18446744073709551615ULL
#undef SHRT_MAX
#define SHRT_MAX INT16_MAX
#undef SHRT_MIN
#define SHRT_MIN INT16_MIN
#undef USHRT_MAX
#define USHRT_MAX UINT16_MAX
#undef INT_MAX
#define INT_MAX INT32_MAX
#undef INT_MIN
#define INT_MIN INT32_MIN
#undef UINT_MAX
#define UINT_MAX UINT32_MAX
#undef LLONG_MAX
#define LLONG_MAX INT64_MAX
#undef LLONG_MIN
#define LLONG_MIN INT64_MIN
#undef ULLONG_MAX
#define ULLONG_MAX UINT64_MAX
#undef SCHAR_MAX
#define SCHAR_MAX INT8_MAX
#undef SCHAR_MIN
#define SCHAR_MIN INT8_MIN
#undef UCHAR_MAX
#define UCHAR_MAX UINT8_MAX
#undef SIZE_MAX
#define SIZE_MAX UINT64_MAX
#undef INT64_C
#define INT64_C(n) n##LL
#undef UINT64_C
#define UINT64_C(n) n##ULL
#undef FLT_MAX
#define FLT_MAX FLT_MAX
#undef FLT_MIN
#define FLT_MIN FLT_MIN
#undef FLT_EPSILON
#define FLT_EPSILON FLT_EPSILON
#undef DBL_MAX
#define DBL_MAX DBL_MAX
#undef DBL_MIN
#define DBL_MIN DBL_MIN
#undef DBL_EPSILON
#define DBL_EPSILON DBL_EPSILON
#undef INFINITY
#define INFINITY INFINITY
#undef NAN
#define NAN NAN
#undef HUGE_VAL
#define HUGE_VAL HUGE_VAL
#undef HUGE_VALF
#define HUGE_VALF HUGE_VALF
#undef errno
#define errno errno
#undef stdin
#define stdin stdin
#undef stdout
#define stdout stdout
#undef stderr
#define stderr stderr
#undef INT8_C
#define INT8_C(n) n
#undef UINT8_C
#define UINT8_C(n) n
#undef INT16_C
#define INT16_C(n) n
#undef UINT16_C
#define UINT16_C(n) n
#undef INT32_C
#define INT32_C(n) n
#undef UINT32_C
#define UINT32_C(n) n##U
#undef FP_NAN
#define FP_NAN FP_NAN
#undef FP_INFINITE
#define FP_INFINITE FP_INFINITE
#undef FP_ZERO
#define FP_ZERO FP_ZERO
#undef FP_SUBNORMAL
#define FP_SUBNORMAL FP_SUBNORMAL
#undef FP_NORMAL
#define FP_NORMAL FP_NORMAL
#undef FE_TONEAREST
#define FE_TONEAREST FE_TONEAREST
#undef FE_TOWARDZERO
#define FE_TOWARDZERO FE_TOWARDZERO
#undef FE_UPWARD
#define FE_UPWARD FE_UPWARD
#undef FE_DOWNWARD
#define FE_DOWNWARD FE_DOWNWARD
