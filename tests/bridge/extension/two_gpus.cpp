// A pretend CUDA runtime with two GPUs, in place of cudart, so that the rules on devices and errors run anywhere.
#include <ATen/cuda/CUDAContext.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/extension.h>
#include <wheelkiln/launch.h>

namespace {
thread_local int current = 0;
thread_local cudaError_t last_error = cudaSuccess;
int calls = 0, devices_set = 0;
}  // namespace

cudaError_t cudaGetDevice(int* device) {
  ++calls;
  *device = current;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  ++calls;
  ++devices_set;
  if (device > 1) return last_error = cudaErrorInvalidDevice;
  current = device;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() {
  ++calls;
  return std::exchange(last_error, cudaSuccess);
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidDevice ? "invalid device ordinal" : "no kernel image is available";
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  properties->major = 8 + device;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void*) {
  found->type = cudaMemoryTypeDevice;
  found->device = 1;
  return cudaSuccess;
}

void define_cuda(py::module_& m) {
  m.def("philox", [](std::optional<at::Generator> given, int numbers) {
    auto* generator =
        at::get_generator_or_default<at::CUDAGeneratorImpl>(given, at::cuda::detail::getDefaultCUDAGenerator());
    const std::lock_guard<std::mutex> lock(generator->mutex_);
    return at::cuda::philox::unpack(generator->philox_cuda_state(numbers));
  });
  m.def("scratch", [](std::size_t bytes) {
    return reinterpret_cast<std::uintptr_t>(c10::cuda::CUDACachingAllocator::get()->allocate(bytes).get());
  });
  m.def("blob_on_the_first_gpu", [] { return torch::from_blob(&calls, {1}, torch::Device(torch::kCUDA, 0)); });
  m.def("runtime_calls", [] { return calls; }).def("devices_set", [] { return devices_set; });
  m.def("context", [] { return current; }).def("set_context", [](int device) { current = device; });
  m.def("where", [](std::vector<at::Tensor>) {
    const auto stream = reinterpret_cast<std::uintptr_t>(wheelkiln::current_stream());
    return std::make_tuple(current, stream, at::cuda::getCurrentDeviceProperties()->major);
  });
  m.def("guarded", [](const at::Tensor&, const at::Tensor& other) {
    std::vector<int> seen{current};
    {
      const at::cuda::CUDAGuard guard(other.device());
      seen.push_back(current);
    }
    seen.push_back(current);
    return seen;
  });
  m.def("failed_launch", [](const at::Tensor& x, bool then_throw) {
    last_error = cudaErrorNoKernelImageForDevice;
    TORCH_CHECK(!then_throw, "the launcher's own error");
    return x;
  });
  m.def("failed_launch_without_tensors", [] {
    wheelkiln::current_stream();
    last_error = cudaErrorNoKernelImageForDevice;
  });
}
