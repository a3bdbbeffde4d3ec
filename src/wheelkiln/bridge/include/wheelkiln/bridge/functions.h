// ATen's functions that are no operators: other ways to make a tensor, checks of arguments, and global settings.
#pragma once

#include <wheelkiln/bridge/operators.h>

namespace wheelkiln::bridge {

// `shape` is empty for one value alone.
at::Tensor tensor_of(const std::vector<at::Scalar>& values, at::IntArrayRef shape, const at::TensorOptions& options);

template <class Values>
at::Tensor tensor_of(const Values& values, const at::TensorOptions& options) {
  return tensor_of({values.begin(), values.end()}, static_cast<std::int64_t>(values.size()), options);
}

// torch::tensor's rule, which is Python's: int64 for integers, and the default dtype for floats.
template <class T>
at::TensorOptions as_in_python(const at::TensorOptions& options) {
  constexpr at::ScalarType type = at::CppTypeToScalarType<T>::value;
  if (options.has_dtype() || std::is_floating_point_v<T>) return options;
  return options.dtype(type == at::kInt ? at::kLong : type);
}

}  // namespace wheelkiln::bridge

namespace at {
WHEELKILN_PRIVATE {

using Deleter = std::function<void(void*)>;
Tensor from_blob(void* data, IntArrayRef shape, IntArrayRef strides, Deleter deleter, TensorOptions options = {});
Tensor from_blob(void* data, IntArrayRef shape, IntArrayRef strides, TensorOptions options = {});
Tensor from_blob(void* data, IntArrayRef shape, Deleter deleter, TensorOptions options = {});
Tensor from_blob(void* data, IntArrayRef shape, TensorOptions options = {});

template <class T>
Tensor tensor(std::initializer_list<T> values, const TensorOptions& options = dtype<T>()) {
  return wheelkiln::bridge::tensor_of(values, options);
}

template <class T>
Tensor tensor(const std::vector<T>& values, const TensorOptions& options = dtype<T>()) {
  return wheelkiln::bridge::tensor_of(values, options);
}

inline std::int64_t numel(const Tensor& tensor) { return tensor.numel(); }
inline std::int64_t size(const Tensor& tensor, std::int64_t dim) { return tensor.size(dim); }
inline bool is_floating_point(const Tensor& tensor) { return tensor.is_floating_point(); }
inline Tensor conj(const Tensor& tensor) { return tensor.conj(); }

inline std::optional<Device> device_of(const Tensor& tensor) {
  return tensor.defined() ? std::optional<Device>(tensor.device()) : std::nullopt;
}

inline std::optional<Device> device_of(const std::optional<Tensor>& tensor) {
  return tensor ? device_of(*tensor) : std::nullopt;
}

using CheckedFrom = const char*;

struct TensorArg {
  TensorArg(const Tensor& value, const char* called, int place) : tensor(value), name(called), pos(place) {}
  const Tensor* operator->() const { return &tensor; }
  const Tensor& operator*() const { return tensor; }
  const Tensor& tensor;
  const char* name;
  int pos;
};

void checkAllSameGPU(CheckedFrom caller, ArrayRef<TensorArg> arguments);
void checkAllSameType(CheckedFrom caller, ArrayRef<TensorArg> arguments);
void checkAllContiguous(CheckedFrom caller, ArrayRef<TensorArg> arguments);
inline void checkContiguous(CheckedFrom caller, const TensorArg& argument) { checkAllContiguous(caller, argument); }

// On the calling thread alone, as in a torch with one thread.
template <class Function>
void parallel_for(std::int64_t begin, std::int64_t end, std::int64_t /* grain */, const Function& function) {
  if (begin < end) function(begin, end);
}
inline int get_num_threads() { return 1; }
inline int get_thread_num() { return 0; }

template <class T, class = std::enable_if_t<std::is_integral_v<T>>>
C10_HOST_DEVICE constexpr T ceil_div(T total, T part) {
  return (total + part - 1) / part;
}

template <class T>
C10_HOST_DEVICE constexpr bool _isnan(T value) {
  return value != value;
}

struct Context {
  bool deterministicAlgorithms() const;
  void alertNotDeterministic(std::string_view caller) const;
};
Context& globalContext();

struct GradMode {
  static bool is_enabled();
};

struct AutoGradMode : wheelkiln::bridge::With {
  explicit AutoGradMode(bool enabled) : With("set_grad_enabled", enabled) {}
};

struct NoGradGuard : AutoGradMode {
  NoGradGuard() : AutoGradMode(false) {}
};

}  // WHEELKILN_PRIVATE

namespace internal {
constexpr std::int64_t GRAIN_SIZE = 32768;
}
}  // namespace at

namespace torch {
WHEELKILN_PRIVATE {

template <class T>
Tensor tensor(std::initializer_list<T> values, const TensorOptions& options = {}) {
  return wheelkiln::bridge::tensor_of(values, wheelkiln::bridge::as_in_python<T>(options));
}

template <class T>
Tensor tensor(const std::vector<T>& values, const TensorOptions& options = {}) {
  return wheelkiln::bridge::tensor_of(values, wheelkiln::bridge::as_in_python<T>(options));
}

template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
Tensor tensor(T value, const TensorOptions& options = {}) {
  return wheelkiln::bridge::tensor_of({Scalar(value)}, {}, wheelkiln::bridge::as_in_python<T>(options));
}

}  // WHEELKILN_PRIVATE
}  // namespace torch

namespace torch::nn::functional {
WHEELKILN_PRIVATE {

// Constant padding only.
class PadFuncOptions {
 public:
  PadFuncOptions(std::vector<std::int64_t> padding) : padding_(std::move(padding)) {}
  const std::vector<std::int64_t>& pad() const { return padding_; }
  double value() const { return value_; }
  PadFuncOptions& value(double value) {
    value_ = value;
    return *this;
  }

 private:
  std::vector<std::int64_t> padding_;
  double value_ = 0;
};

at::Tensor pad(const at::Tensor& input, const PadFuncOptions& options);

}  // WHEELKILN_PRIVATE
}  // namespace torch::nn::functional
