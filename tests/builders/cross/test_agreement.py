"""Where host and device could disagree, a cross build stops. Where they cannot, it does not."""

import pytest

pytestmark = [pytest.mark.network, pytest.mark.linux]


def launching(arguments, kernel="fill"):
    return f"\nvoid launch(void* p) {{ {kernel}<<<1, 1>>>({arguments}); }}"


REFUSED = {
    "a long parameter": (
        "__global__ void fill(float* out, long count) { *out = count; }" + launching("(float*)p, 1"),
        ["fill(float*, long)", "`count`", "8 bytes", "4 bytes"],
    ),
    "a long that padding hides": (
        "struct Job { unsigned long count; void* out; };\n"
        "__global__ void fill(Job job) { *(int*)job.out = job.count; }" + launching("Job{1, p}"),
        ["fill(Job)", "`job.count`"],
    ),
    "a wchar_t behind two pointers": (
        "struct Row { Row* next; const wchar_t* name; };\n"
        "__global__ void fill(Row* rows) { rows->next = (Row*)rows->name; }" + launching("(Row*)p"),
        ["`rows[0].name[0]`", "wchar_t"],
    ),
    "a system's typedef in a template": (
        "template <class T> __global__ void fill(void* out) { *(T*)out = 1; }"
        + launching("p", "fill<int_fast32_t>"),
        ["fill<int>", "does not hold it"],
    ),
    "long as a template's argument": (
        "template <class T> __global__ void fill(void* out) { *(T*)out = 1; }" + launching("p", "fill<long>"),
        ["fill<long>", "`long`"],
    ),
    "two kernels that are one on Windows": (
        "template <class T> __global__ void fill(void* out) { *(T*)out = sizeof(T); }\n"
        "void launch(void* p) { fill<int64_t><<<1, 1>>>(p); fill<long long><<<1, 1>>>(p); }",
        ["fill<long long>", "has 2 of that name"],
    ),
    "members in another order": (
        "struct Size {\n#ifdef _WIN32\nint rows, columns;\n#else\nint columns, rows;\n#endif\n};\n"
        "__global__ void fill(int* out, Size size) { *out = size.rows; }" + launching("(int*)p, Size{}"),
        ["fill(int*, Size)", "`columns` (kernel.cu:6) for the GPU", "`rows` (kernel.cu:4) for Windows"],
    ),
    "a macro under __CUDA_ARCH__": (
        "#ifdef _WIN32\n#define TILE 64\n#else\n#define TILE 128\n#endif\n"
        "__device__ int tile() {\n#if __CUDA_ARCH__ >= 800\nreturn TILE;\n#endif\n}\n"
        "__global__ void fill(int* out) { *out = tile(); }\n"
        "void launch(void* p) { fill<<<1, TILE>>>((int*)p); }",
        ["fill(int*)", "`128`", "`64`"],
    ),
    "a constant that measures long": (
        "namespace n { constexpr int kWords = 64 / sizeof(long); }\n"
        "__global__ void fill(int* out) { *out = n::kWords; }\n"
        "void launch(void* p) { fill<<<1, n::kWords>>>((int*)p); }",
        ["fill(int*)", "`long` (kernel.cu:2)"],
    ),
    "a struct behind void*": (
        "struct Table { long offset; };\n"
        "__global__ void fill(void* table) { ((Table*)table)->offset = 1; }" + launching("p"),
        ["fill(void*)", "`long` (kernel.cu:2)"],
    ),
    "a device variable": (
        "__constant__ long table[4];\n__global__ void fill(int* out) { *out = table[0]; }\n"
        "void launch(void* p) { cudaMemcpyToSymbol(table, p, sizeof table); fill<<<1, 1>>>((int*)p); }",
        ["device variable table", "`table[0]`"],
    ),
    "a managed variable": (
        "__managed__ int total;\n__global__ void fill() { total += 1; }\n"
        "void launch(void*) { total = 0; fill<<<1, 1>>>(); }",
        ["fill()", "__managed__"],
    ),
    "a lambda": (
        "template <class F> __global__ void fill(F f) { f(); }\n"
        "void launch(void* p) { int n = 1; fill<<<1, 1>>>([=] __device__() { *(int*)p = n; }); }",
        ["fill<", "lambda"],
    ),
    "long in the host's pass alone": (
        "#ifdef __CUDA_ARCH__\ntypedef int64_t Index;\n#else\ntypedef long Index;\n#endif\n"
        '#line 1 "generated.in"\nstruct Table { Index offset; };\n'
        "__global__ void fill(void* table) { ((Table*)table)->offset = 1; }" + launching("p"),
        ["fill(void*)", "`long` (kernel.cu:5)"],
    ),
    "a kernel that only Windows launches": (
        "template <int N> __global__ void fill(int* out) { *out = N; }\nvoid launch(void* p) {\n"
        "#ifdef _WIN32\nfill<2><<<1, 1>>>((int*)p);\n#else\nfill<1><<<1, 1>>>((int*)p);\n#endif\n}",
        ["fill<2>", "does not hold it"],
    ),
}

# Built in test_launches.py, which also compares what it launches.
ALIKE = """
#include <cassert>
#include <cerrno>
#include <cfloat>
#include <climits>
#include <cmath>
#include <iostream>
#include <mutex>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define NDEBUG
#include <cub/block/block_reduce.cuh>
#undef NDEBUG
#include <cassert>
#ifdef _WIN32
#define EXPORT __declspec(dllexport)
static const char* system_name() { return "windows"; }
#else
#define EXPORT
static const char* system_name() { return "linux"; }
#endif
static long count;  // the host's own, with the name of a kernel's parameter
struct Base { char sign; int64_t stride; };
struct Job : Base {
  unsigned char low : 3;
  unsigned high : 20;
  enum Mode { kFast, kExact } mode;
  union { float f; uint bits; };
  half2 pair[2];
  __host__ __device__ Job() : Base{-1, 1LL << 40}, low{5}, high{77}, mode{kExact}, bits{9}, pair{} {}
  __device__ Job(int) : Base{}, low{1} { asm volatile("bar.sync 0;"); }
};
__constant__ int64_t table[4];
static __device__ float scale;
template <int N> struct Tile { template <int M> static __device__ int at() { return M; } };
namespace {
template <class T, int64_t N>
__global__ void __launch_bounds__(32) fill(T* out, size_t count, Job job) {
  __shared__ typename cub::BlockReduce<float, 32>::TempStorage shared;
  long index = static_cast<long>(blockIdx.x) * 32L + (long)threadIdx.x;
  assert(index < INT64_MAX && count != SIZE_MAX && count != UINT_MAX);
  float most = fminf(FLT_MAX, -INFINITY) * M_LOG2E * M_PI + DBL_EPSILON + UINT64_C(1);
  out[index] = cub::BlockReduce<float, 32>(shared).Sum(most) + table[0] * scale + job.high;
}
}
static __global__ void plain(char c, bool b, double d) {}
extern "C" __global__ void unmangled(const __grid_constant__ Job job) {}
template <class T, std::enable_if_t<std::is_floating_point<T>::value, int> = 0, auto N = 3>
__global__ std::enable_if_t<std::is_floating_point_v<T>> chosen(T* out, std::nullptr_t) {
  if (out == NULL || reinterpret_cast<unsigned long>(out) % 16) return;
  *out = UINT32_C(1);
#if defined(__CUDA_ARCH__) && !defined(__CUDA__)
  *out += FP_SUBNORMAL * 0;
#endif
}
struct Empty { void check() const { fprintf(stderr, "%d", errno); } };
struct Large { float values[2000]; };
template <class... T> __global__ void many(T... values) {}
EXPORT void launch(void* p) {
  static std::once_flag once;
  std::call_once(once, [] { std::cout << system_name() << ' ' << ++count << std::endl; });
  const int64_t values[4] = {1, -2, 3, 1LL << 35};
  cudaMemcpyToSymbol(table, values, sizeof values);
  fill<int64_t, 1LL << 33><<<dim3(1, 2, 3), min(32, 64u), 16>>>((int64_t*)p, 1ull << 34, Job());
  plain<<<max(1, 2), 1>>>(char(200) < 0, true, rsqrtf(3.0f));
  unmangled<<<1, 1>>>(Job());
  chosen<<<1, 1>>>((float*)p, nullptr);
  many<<<1, 1>>>(Empty{}, Large{{1, 2}}, make_int3(1, 2, 3));
}
"""


@pytest.mark.parametrize("case", REFUSED)
def test_it_stops_and_names_the_kernel_and_the_reason(package, team, case):
    source, expected = REFUSED[case]
    package(source)
    result = team.build("--out", "out", status=1)
    (failure,) = result["failed"]
    assert [text for text in expected if text not in failure["message"]] == [], failure["message"]
    assert "kernel.cu" in failure["message"]
    assert "Build it natively" in failure["fix"]
    assert not list(team.folder.glob("out/*.whl"))


def test_long_is_the_same_on_arm_and_wchar_t_is_not(package, team):
    package(REFUSED["a long that padding hides"][0], os="linux-aarch64")
    assert team.build("--out", "out")["wheels"]
    package(REFUSED["a wchar_t behind two pointers"][0], os="linux-aarch64")
    (failure,) = team.build("--out", "out", status=1)["failed"]
    assert "signed, 4 bytes) in the GPU code, and wchar_t (unsigned, 4 bytes)" in failure["message"]


def test_a_cxx_file_must_read_a_kernels_struct_as_it_does_on_linux(package, team):
    """Right for GCC and for MSVC, and so wrong for a cross build, which is neither."""
    recipe = package(
        '#include "job.h"\n__global__ void fill(Job job) {}\nvoid start(Job job) { fill<<<1, 1>>>(job); }'
    )
    (recipe / "source/job.h").write_text(
        "#if defined(__CUDACC__) || defined(__linux__)\n#define ALIGNED __attribute__((aligned(16)))\n"
        "#else\n#define ALIGNED\n#endif\n"
        "struct ALIGNED Point { int x; };\nstruct Job { Point at; int count; };\nvoid start(Job);\n"
    )
    with (recipe / "source/binding.cpp").open("a") as binding:
        binding.write('#include "job.h"\nvoid launch(void*) { start({{1}, 7}); }\n')
    (failure,) = team.build("--out", "out", status=1)["failed"]
    assert "binding.cpp: the kernel fill(Job) cannot be cross-built" in failure["message"]
    assert "job.h:6" in failure["message"]
