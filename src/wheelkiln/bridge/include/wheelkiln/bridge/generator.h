// Random generators, as references to torch's own, so that a kernel draws from the stream that a seed set.
#pragma once

#include <wheelkiln/bridge/device.h>
#include <wheelkiln/bridge/object.h>

namespace at {
WHEELKILN_PRIVATE {

// torch's also has pointers, for a CUDA graph. Python cannot reach those, so drawing under capture raises.
struct PhiloxCudaState {
  union Payload {
    std::uint64_t val;
    std::int64_t* ptr;
  };

  PhiloxCudaState() = default;
  PhiloxCudaState(std::uint64_t seed, std::uint64_t offset) : seed_{seed}, offset_{offset} {}

  Payload seed_{}, offset_{};
  std::uint32_t offset_intragraph_ = 0;
  bool captured_ = false;
};

struct CUDAGeneratorImpl {
  std::uint64_t current_seed() const;
  PhiloxCudaState philox_cuda_state(std::uint64_t increment);  // reserves that many numbers for each thread

  wheelkiln::bridge::Shared object;
  std::mutex mutex_;
};

class Generator {
 public:
  Generator() = default;
  explicit Generator(wheelkiln::bridge::Ref object);

  bool defined() const { return impl_ != nullptr; }
  Device device() const;
  std::uint64_t current_seed() const { return implementation().current_seed(); }
  std::mutex& mutex() const { return implementation().mutex_; }
  CUDAGeneratorImpl& implementation() const;
  template <class T>
  T* get() const {
    static_assert(std::is_same_v<T, CUDAGeneratorImpl>, WHEELKILN_MISSING("This kind of generator"));
    TORCH_CHECK(device().is_cuda(), "Expected a 'cuda' device type for generator but found '", device().type(), "'");
    return impl_.get();
  }

 private:
  std::shared_ptr<CUDAGeneratorImpl> impl_;
};

template <class T>
T* get_generator_or_default(const std::optional<Generator>& given, const Generator& otherwise) {
  return (given && given->defined() ? *given : otherwise).template get<T>();
}

template <class T>
T* check_generator(const std::optional<Generator>& given) {
  return get_generator_or_default<T>(given, Generator());
}

}  // WHEELKILN_PRIVATE
}  // namespace at

namespace at::cuda::detail {
WHEELKILN_PRIVATE {
const Generator& getDefaultCUDAGenerator(DeviceIndex device = -1);
}
}  // namespace at::cuda::detail

namespace at::cuda::philox {
WHEELKILN_PRIVATE {
C10_HOST_DEVICE inline std::tuple<std::uint64_t, std::uint64_t> unpack(PhiloxCudaState state) {
  return std::make_tuple(state.seed_.val, state.offset_.val);
}
}  // WHEELKILN_PRIVATE
}  // namespace at::cuda::philox
