// Generators: the seed and the offset are those of torch's own object.
#include "internal.h"

namespace wheelkiln::bridge {

bool load(Call&, Object* object, at::Generator& out) {
  const bool fits = PyObject_IsInstance(object, in_torch("Generator").get()) == 1;
  if (fits) out = at::Generator(Ref::borrow(object));
  return fits;
}

Ref make(const at::Generator& value) {
  return value.defined() ? Ref::borrow(value.implementation().object.get()) : none();
}

}  // namespace wheelkiln::bridge

using namespace wheelkiln::bridge;

namespace at {
WHEELKILN_PRIVATE {
namespace {

std::uint64_t ask(const Shared& generator, PyObject* method) {
  const unsigned long long value = PyLong_AsUnsignedLongLong(call_method(generator.get(), method).get());
  if (PyErr_Occurred()) throw PythonError::fetch();
  return value;
}

}  // namespace

std::uint64_t CUDAGeneratorImpl::current_seed() const {
  Gil gil;
  return ask(object, NAME("initial_seed"));
}

// No Python code runs between reading the offset and moving it, so no other thread can draw the same numbers.
PhiloxCudaState CUDAGeneratorImpl::philox_cuda_state(std::uint64_t increment) {
  Gil gil;
  const PhiloxCudaState state(current_seed(), ask(object, NAME("get_offset")));
  call_method(object.get(), NAME("set_offset"), to_python(state.offset_.val + (increment + 3) / 4 * 4));
  return state;
}

Generator::Generator(Ref object) : impl_(std::make_shared<CUDAGeneratorImpl>()) { impl_->object = share(object); }

CUDAGeneratorImpl& Generator::implementation() const {
  TORCH_CHECK(defined(), "The generator is undefined");
  return *impl_;
}

Device Generator::device() const {
  Gil gil;
  return wheelkiln::bridge::device_of(attribute(implementation().object.get(), NAME("device")).get());
}

}  // WHEELKILN_PRIVATE
}  // namespace at

namespace at::cuda::detail {
WHEELKILN_PRIVATE {

const Generator& getDefaultCUDAGenerator(DeviceIndex device) {
  // Each thread has its own handle and so its own mutex, or one could wait for it while holding the GIL.
  static auto& handles = *new std::map<PyThreadState*, std::map<std::int64_t, Generator>>;
  Gil gil;
  auto& known = handles[PyThreadState_Get()];
  const std::int64_t index = device < 0 ? integer_of(call_function(in_torch("cuda.current_device"))) : device;
  if (known.count(index) == 0) {
    call_function(in_torch("cuda.init"));
    known.emplace(index, Ref::steal(PySequence_GetItem(in_torch("cuda.default_generators").get(), index)));
  }
  return known.at(index);
}

}  // WHEELKILN_PRIVATE
}  // namespace at::cuda::detail
