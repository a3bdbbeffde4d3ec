"""The rules on source text, by themselves. test_agreement.py runs them through real compilers."""

import pytest

from wheelkiln.builders.cross.agreement import Disagreement
from wheelkiln.builders.cross.shared_source import check_source, declarations, named_by, without_device_bodies
from wheelkiln.model.axes import Platform


def preprocessed(source):
    for place in ("global", "device", "host", "shared"):
        source = source.replace(f"__{place}__", f"__attribute__(({place}))")
    return f'\n# 1 "../tree/k.cu"\n{source}\n'


def check(source, kernel="k(void*)", platform=Platform.WINDOWS):
    """TILE stands for a macro that differs."""
    linux, target = (declarations(preprocessed(source.replace("TILE", tile))) for tile in ("128", "64"))
    check_source(named_by([kernel]), linux, target, platform)


def kernel(body):
    return f"__global__ void k(void* p) {{ {body} }}"


USES = kernel("use(kSize);")


@pytest.mark.parametrize(
    "source",
    [
        kernel("extern __shared__ long s[]; s[0] = 1;"),
        "extern __shared__ long s[];" + kernel("s[0] = 1;"),
        kernel("long v[4]; memcpy(v, p, 32);"),
        kernel("long v; memcpy(&v, p, 8);"),
        kernel("long v = 0; *(decltype(v)*)p = v;"),
        kernel("long a = 0, *b = 0;"),
        kernel("struct Row { long a, b; }; ((Row*)p)->b = 1;"),
        kernel("*(unsigned long volatile*)p = 1;"),
        kernel("(*(long(*)[4])p)[1] = 1;"),
        kernel("using Word = long; *(Word*)p = 1;"),
        kernel("typedef long Word; *(Word*)p = 1;"),
        kernel("load<long>(p);"),
        kernel("use(sizeof(long));"),
        kernel("*(long2*)p = {};"),
        "__host__ __device__ int size(int n) { long wide = n; return wide * wide; }" + kernel("size(1);"),
        "constexpr uint64_t kSize = 0UL - 1;" + USES,
        "constexpr uint64_t kSize = 0xFFFFFFFFUL + 1;" + USES,
        "constexpr uint64_t kSize = (1UL) << 40;" + USES,
        "constexpr uint64_t kSize = kOther * 4UL;" + USES,
        "static const int kSize(TILE);" + USES,
        "namespace a { enum { kSize = TILE }; }" + USES,
        "namespace kSize = sizeTILE;" + USES,
        "#pragma pack(TILE)\n" + kernel(""),
        "template <int N, bool B = N <= 4> " + kernel("use(TILE);"),
        "template <int N, bool B = N < 4> void other() {} constexpr int kSize = TILE;" + USES,
        "struct Size { __device__ Size() : rows{1}, columns{TILE} {} };" + kernel("Size();"),
        "template <class T> struct Lanes {}; template <> struct Lanes<long long> { int n; };"
        + kernel("Lanes<int64_t>();"),
        "constexpr bool kSize = std::is_same_v<int64_t, long long>;" + USES,
        'constexpr int operator"" _k(unsigned long long n) { return sizeof(long) * n; }' + kernel("use(n);"),
        '__host__ __device__ void show(long* n) { printf("%p", n); *n = 1; }' + kernel("show(p);"),
        kernel("") + "void go(void* p) { long n = 5; void* a[] = {&p, &n}; cudaLaunchKernel(k, 1, 1, a); }",
        kernel("") + "void go(void* p) { k<<<1, 64, 64 * sizeof(long)>>>(p); }",
    ],
)
def test_refused(source):
    with pytest.raises(Disagreement) as refusal:
        check(source)
    assert refusal.value.thing == "the kernel k(void*)"


@pytest.mark.parametrize(
    "source",
    [
        kernel("for (long i = (long)n * 2L, j = 0; i < long(n); ++i) use(i & j, std::min<long>(i, j));"),
        kernel("use(reinterpret_cast<unsigned long>(p) % 16, static_cast<long>(n), 1UL << 40);"),
        kernel("*(unsigned long long*)p = sizeof(long long int);"),
        "struct Tile { __device__ long at(long row, long column) const { return row; } };"
        + kernel("Tile();"),
        "constexpr size_t kSize = 48UL * 1024 + (1UL << 10), kAll = 0xFFFFFFFFUL;" + USES,
        "constexpr int kUnused = TILE; long counter; void host() { long* x = f(TILE); }" + kernel("counter;"),
        kernel("") + "void go(void* p) { check(static_cast<long>(n)); long m = n; k<<<m, TILE>>>(p); }",
        "__host__ __device__ int64_t twice(long long n) { return 2 * n; }" + kernel("twice(1);"),
        # CUTLASS has these three.
        kernel("\n  #pragma unroll TILE\n for (;;) {}"),
        'constexpr float operator"" _h(long double x) { return x; }'
        'constexpr float operator"" _h(unsigned long long x) { return x; }' + kernel("int64_t x;"),
        '__host__ __device__ void show(long n) { printf("%ld", n); }'
        '__host__ __device__ void show(long long n) { printf("%lld", n); }' + kernel("show(int64_t{1});"),
    ],
)
def test_accepted(source):
    assert check(source) is None


def test_a_templates_argument_is_followed_and_arm_has_linuxs_long():
    source = "struct Traits { long n; }; template <class T> __global__ void k(void* p) {}"
    check(source, "void k<int>(void*)")
    check(source, "void k<Traits>(void*)", Platform.LINUX_AARCH64)
    with pytest.raises(Disagreement):
        check(source, "void k<Traits>(void*)")


def test_only_what_the_host_cannot_need_is_emptied():
    kept = (
        '__host__ __device__ int a() { return "}"[0]; } __device__ constexpr int b() { return 1; }'
        "__device__ auto c() { return 2; } __device__ int d[2] = {3, 4}; __device__ int e{5};"
    )
    emptied = "struct S { public: __device__ S() : m{6} {%s} }; __global__ void k(int n = f({7})) {%s}"
    assert without_device_bodies(preprocessed(kept + emptied % ("g('{');", "{ h(); }"))) == preprocessed(
        kept + emptied % ("", "")
    )
