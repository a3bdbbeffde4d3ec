// What the parts share. Kernel files never see it.
//
// One binary runs on every CPython from 3.9, whichever headers built it. So references are counted with
// Py_IncRef and Py_DecRef only, through Ref: from 3.12 the macros assume that None is immortal.
#pragma once

#ifndef Py_LIMITED_API
#define Py_LIMITED_API 0x03090000
#endif
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <wheelkiln/bridge/functions.h>

// A Python string that is made once.
#define NAME(text)                                                                                                 \
  [] {                                                                                                             \
    static PyObject* const interned = ::wheelkiln::bridge::Ref::steal(PyUnicode_InternFromString(text)).release(); \
    return interned;                                                                                               \
  }()

namespace wheelkiln::bridge {

// Drops a reference from any thread, and even from a static's destructor after Python has ended.
void release_anywhere(PyObject* object) noexcept;

// A Python exception on its way through C++. It comes out as the same object, so OutOfMemoryError stays itself.
class PythonError : public c10::Error {
 public:
  static PythonError fetch();
  void restore() const;

 private:
  PythonError(std::string message, PyObject* value) : Error(std::move(message)), value_(value, release_anywhere) {}
  std::shared_ptr<PyObject> value_;
};

// Sets the Python error for the exception that is being handled.
void raise_in_python() noexcept;

Ref attribute(PyObject* owner, PyObject* name);
Ref optional_attribute(PyObject* owner, const char* name);  // null if there is none
std::string text_of(PyObject* object);                      // str(object)
std::int64_t integer_of(const Ref& number);
bool truth_of(const Ref& value);
Ref run_python(const char* source);  // gives a module that holds what the source defines

template <class... Arguments>
Ref call_method(PyObject* owner, PyObject* name, const Arguments&... arguments) {
  return Ref::steal(PyObject_CallMethodObjArgs(owner, name, arguments.get()..., nullptr));
}

template <class... Arguments>
Ref call_function(const Ref& function, const Arguments&... arguments) {
  return Ref::steal(PyObject_CallFunctionObjArgs(function.get(), to_python(arguments).get()..., nullptr));
}

// Python source that is run at its first use. It needs the GIL.
class Script {
 public:
  explicit constexpr Script(const char* source) : source_(source) {}
  template <class... Arguments>
  Ref call(const char* function, const Arguments&... arguments) {
    if (module_ == nullptr) module_ = run_python(source_).release();
    return call_function(Ref::steal(PyObject_GetAttrString(module_, function)), arguments...);
  }

 private:
  const char* source_;
  PyObject* module_ = nullptr;
};

// The keyword arguments of a call.
class Keywords {
 public:
  Keywords& set(PyObject* name, const Ref& value);
  Ref call(PyObject* function, const std::vector<Ref>& arguments) const;

 private:
  Ref dict_ = Ref::steal(PyDict_New());
};

// The running torch, imported at first use. It needs the GIL.
PyObject* torch_module();
bool is_tensor(PyObject* object);
std::optional<at::ScalarType> scalar_type_of(PyObject* dtype);
at::Device device_of(PyObject* device);
Ref in_torch(std::string_view path);  // such as "cuda.current_device"

// As torch has one TensorImpl for a tensor, all handles of a Python tensor share one of these.
struct TensorData {
  TensorData() = default;
  TensorData(const TensorData&) = delete;
  TensorData& operator=(const TensorData&) = delete;
  ~TensorData();

  PyObject* object = nullptr;
  void* pointer = nullptr;
  std::vector<std::int64_t> layout;  // the sizes, then the strides
  std::int64_t numel = 1;
  at::ScalarType dtype = at::kFloat;
  at::Device device = at::kCPU;
  at::Tensor base;  // what this is a view of; torch keeps that alive too, with its sizes()
  at::Tensor gradient;  // likewise, once grad() has been asked for
};

at::Tensor read_tensor(Ref object);
const TensorData& data_of(const at::Tensor& tensor);  // throws if the tensor is undefined

int device_holding(void* memory);  // the index of the GPU

// Whether this thread's call has had to do with CUDA. Until it has, the runtime is left asleep: waking it
// fails on a machine with no driver, and spoils a later fork on a machine with one.
inline thread_local bool cuda_in_use = false;

}  // namespace wheelkiln::bridge
