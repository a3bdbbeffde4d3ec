// A CUDA runtime that runs nothing, and tells a hook what it was asked to do.
// Any function that a module wants and this file lacks is added as UNSUPPORTED(name).
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <map>

#ifdef _WIN32
#define API extern "C" __declspec(dllexport)
#else
#define API extern "C" __attribute__((visibility("default")))
#endif

#define UNSUPPORTED(name) \
  API int stand_in_##name() __asm__(#name); \
  int stand_in_##name() { return tell(#name, "", {}), cudaErrorNotSupported; }

namespace {

using Number = std::uint64_t;
using Hook = void (*)(const char* what, const char* name, const Number* numbers, int count, const void* data,
                      Number size);

Hook hook;
int device_sm;
struct { dim3 grid, block; size_t shared; cudaStream_t stream; } pushed;

std::map<const void*, const char*>& names() {
  static std::map<const void*, const char*> registered;
  return registered;
}

const char* name_of(const void* address) { return names().count(address) ? names()[address] : "(not registered)"; }

template <class T> Number number(T* pointer) { return reinterpret_cast<Number>(pointer); }
template <class T> Number number(T value) { return static_cast<Number>(value); }

cudaError_t tell(const char* what, const char* name, std::initializer_list<Number> numbers,
                 const void* data = nullptr, Number size = 0) {
  if (hook) hook(what, name, numbers.begin(), static_cast<int>(numbers.size()), data, size);
  return cudaSuccess;
}

cudaError_t launch(const void* kernel, dim3 g, dim3 b, void** arguments, size_t shared, cudaStream_t stream,
                   bool per_thread) {
  if (per_thread && !stream) stream = cudaStreamPerThread;
  return tell("launch", name_of(kernel), {g.x, g.y, g.z, b.x, b.y, b.z, shared, number(stream)}, arguments);
}

// The map goes to a kernel by value, so it is made of all that was asked for.
CUresult encode_tensor_map(void* map, int type, unsigned rank, void* address, const Number* sizes,
                           const Number* strides, const unsigned* box, const unsigned* steps, int interleave,
                           int swizzle, int promotion, int fill) {
  if (number(map) % 64 != 0 || rank > 5) return CUDA_ERROR_INVALID_VALUE;
  Number words[16] = {number(address), number(type) << 32 | rank,
                      number(interleave) << 48 | number(swizzle) << 32 | number(promotion) << 16 | number(fill)};
  for (unsigned i = 0; i < rank; ++i) {
    words[3 + i] = sizes[i] << 24 | number(box[i]) << 8 | steps[i];
    words[8 + i] = i + 1 < rank ? strides[i] : 0;
  }
  std::memcpy(map, words, sizeof words);
  return CUDA_SUCCESS;
}

CUresult driver_version(int* version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }

cudaError_t driver_function(const char* name, void** address, int* status) {
  *address = !std::strcmp(name, "cuTensorMapEncodeTiled") ? reinterpret_cast<void*>(&encode_tensor_map)
             : !std::strcmp(name, "cuDriverGetVersion")   ? reinterpret_cast<void*>(&driver_version)
                                                          : nullptr;
  if (status) *status = *address ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return tell("driver function", name, {});
}

cudaError_t copy(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t stream) {
  if (kind == cudaMemcpyHostToDevice) return tell("copy", "", {number(to), number(stream)}, from, size);
  if (kind != cudaMemcpyDeviceToHost) return tell("copy", "", {number(to), number(from), size, number(stream)});
  std::memset(to, 0, size);
  return tell("copy back", "", {number(from), size, number(stream)});
}

}  // namespace

// Under other names in C++, as the headers declare these with attributes and macros of their own.
#define DEFINE(Result, name, ...)                   \
  API Result recorded_##name(__VA_ARGS__) __asm__(#name); \
  Result recorded_##name(__VA_ARGS__)

API void start_recording(Hook given, int sm) { hook = given, device_sm = sm; }

DEFINE(void**, __cudaRegisterFatBinary, void* wrapper) { return static_cast<void**>(wrapper); }
DEFINE(void, __cudaRegisterFatBinaryEnd, void**) {}
DEFINE(void, __cudaUnregisterFatBinary, void**) {}
DEFINE(char, __cudaInitModule, void**) { return 0; }
DEFINE(void, __cudaRegisterVar, void**, void* shadow, char*, const char* name) { names()[shadow] = name; }
DEFINE(void, __cudaRegisterFunction, void**, void* stub, char*, const char* name) {
  tell("register", names()[stub] = name, {});
}

DEFINE(unsigned, __cudaPushCallConfiguration, dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  return pushed = {grid, block, shared, stream}, 0;
}
DEFINE(int, __cudaPopCallConfiguration, dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
  return *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared, *stream = pushed.stream, 0;
}
DEFINE(int, __cudaGetKernel, void** kernel, void* stub) { return *kernel = stub, 0; }

#define LAUNCH const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t stream
DEFINE(int, cudaLaunchKernel, LAUNCH) { return launch(kernel, grid, block, arguments, shared, stream, false); }
DEFINE(int, __cudaLaunchKernel, LAUNCH) { return launch(kernel, grid, block, arguments, shared, stream, false); }
DEFINE(int, cudaLaunchKernel_ptsz, LAUNCH) { return launch(kernel, grid, block, arguments, shared, stream, true); }
DEFINE(int, __cudaLaunchKernel_ptsz, LAUNCH) { return launch(kernel, grid, block, arguments, shared, stream, true); }
DEFINE(int, cudaLaunchCooperativeKernel, LAUNCH) {
  return tell("cooperative", "", {}), launch(kernel, grid, block, arguments, shared, stream, false);
}
DEFINE(int, cudaLaunchKernelExC, const cudaLaunchConfig_t* how, const void* kernel, void** arguments) {
  for (const cudaLaunchAttribute* each = how->attrs; each != how->attrs + how->numAttrs; ++each) {
    const bool is_cluster = each->id == cudaLaunchAttributeClusterDimension;
    tell("launch attribute", "", {number(each->id)}, &each->val, is_cluster ? sizeof(dim3) : sizeof(int));
  }
  return launch(kernel, how->gridDim, how->blockDim, arguments, how->dynamicSmemBytes, how->stream, false);
}
DEFINE(int, cudaFuncSetAttribute, const void* kernel, int attribute, int value) {
  return tell("attribute", name_of(kernel), {number(attribute), number(value)});
}

DEFINE(int, cudaMemcpy, void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  return copy(to, from, size, kind, nullptr);
}
DEFINE(int, cudaMemcpyAsync, void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t stream) {
  return copy(to, from, size, kind, stream);
}
DEFINE(int, cudaMemcpyToSymbol, const void* shadow, const void* from, size_t size, size_t at, cudaMemcpyKind kind) {
  return tell("copy", name_of(shadow), {at, size}, from, kind == cudaMemcpyHostToDevice ? size : 0);
}
DEFINE(int, cudaMemset, void* to, int value, size_t size) { return tell("set", "", {number(to), number(value), size}); }
DEFINE(int, cudaMemsetAsync, void* to, int value, size_t size, cudaStream_t stream) {
  return tell("set", "", {number(to), number(value), size, number(stream)});
}
DEFINE(int, cudaMalloc, Number* address, size_t size) {
  static Number next = Number{0x6F} << 40;
  return *address = next += Number{1} << 36, tell("allocate", "", {size});
}
DEFINE(int, cudaFree, void* address) { return tell("free", "", {number(address)}); }
DEFINE(int, cudaStreamSynchronize, cudaStream_t stream) { return tell("wait", "", {number(stream)}); }
DEFINE(int, cudaDeviceSynchronize) { return tell("wait", "", {}); }

DEFINE(int, cudaGetLastError) { return 0; }
DEFINE(int, cudaPeekAtLastError) { return 0; }
DEFINE(const char*, cudaGetErrorString, int) { return "the recording runtime lacks this call"; }
DEFINE(int, cudaSetDevice, int) { return 0; }
DEFINE(int, cudaGetDevice, int* device) { return *device = 0; }
DEFINE(int, cudaGetDeviceCount, int* count) { return *count = 1, 0; }
DEFINE(int, cudaGetDriverEntryPoint, const char* name, void** address, Number, int* status) {
  return driver_function(name, address, status);
}
DEFINE(int, cudaGetDriverEntryPointByVersion, const char* name, void** address, unsigned, Number, int* status) {
  return driver_function(name, address, status);
}
DEFINE(int, cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int* blocks) { return *blocks = 2, 0; }
DEFINE(int, cudaFuncGetAttributes, cudaFuncAttributes* found) {
  *found = {};
  return found->maxThreadsPerBlock = 1024, found->ptxVersion = found->binaryVersion = device_sm, 0;
}

DEFINE(int, cudaGetDeviceProperties, cudaDeviceProp* found, int) {
  *found = {};
  found->major = device_sm / 10, found->minor = device_sm % 10;
  found->multiProcessorCount = 100, found->warpSize = 32, found->maxThreadsPerBlock = 1024;
  found->sharedMemPerBlock = 48 << 10;
  found->sharedMemPerBlockOptin = found->sharedMemPerMultiprocessor = 99 << 10;
  return 0;
}
DEFINE(int, cudaGetDeviceProperties_v2, cudaDeviceProp* found, int device) {
  return recorded_cudaGetDeviceProperties(found, device);
}
DEFINE(int, cudaDeviceGetAttribute, int* value, cudaDeviceAttr attribute, int) {
  const std::map<cudaDeviceAttr, int> known = {
      {cudaDevAttrComputeCapabilityMajor, device_sm / 10}, {cudaDevAttrComputeCapabilityMinor, device_sm % 10},
      {cudaDevAttrMultiProcessorCount, 100},               {cudaDevAttrWarpSize, 32},
      {cudaDevAttrMaxThreadsPerBlock, 1024},               {cudaDevAttrMaxGridDimX, INT32_MAX},
      {cudaDevAttrMaxSharedMemoryPerBlock, 48 << 10},      {cudaDevAttrMaxSharedMemoryPerBlockOptin, 99 << 10},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, 99 << 10}};
  return known.count(attribute) ? (*value = known.at(attribute), cudaSuccess) : cudaErrorNotSupported;
}
