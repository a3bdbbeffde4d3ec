// Python's own types, to and from C++.
#include "internal.h"

namespace wheelkiln::bridge {
namespace {

// Whether the conversion just tried worked. An interrupt or a lack of memory is not a mismatch, and goes on.
bool converted() {
  if (!PyErr_Occurred()) return true;
  if (!PyErr_ExceptionMatches(PyExc_Exception) || PyErr_ExceptionMatches(PyExc_MemoryError)) throw PythonError::fetch();
  PyErr_Clear();
  return false;
}

// By __index__ only: a float is never cut down to an integer.
Ref as_integer(PyObject* object) {
  if (!PyIndex_Check(object)) return {};
  PyObject* integer = PyNumber_Index(object);
  return converted() ? Ref::steal(integer) : Ref();
}

Ref fill(PyObject* created, int (*set_item)(PyObject*, Py_ssize_t, PyObject*), const std::vector<Ref>& items) {
  Ref sequence = Ref::steal(created);
  Py_ssize_t position = 0;
  for (Ref item : items) set_item(created, position++, item.release());
  return sequence;
}

}  // namespace

bool is_none(Object* object) { return object == Py_None; }

bool load(Call& call, Object* object, bool& out) {
  if (object != Py_True && object != Py_False) {
    if (!call.convert || !PyObject_HasAttrString(object, "__bool__")) return false;
  }
  out = PyObject_IsTrue(object) > 0;
  return converted();
}

bool load(Call&, Object* object, long long& out) {
  const Ref integer = as_integer(object);
  if (integer) out = PyLong_AsLongLong(integer.get());
  return integer && converted();
}

bool load(Call&, Object* object, unsigned long long& out) {
  const Ref integer = as_integer(object);
  if (integer) out = PyLong_AsUnsignedLongLong(integer.get());
  return integer && converted();
}

bool load(Call& call, Object* object, double& out) {
  if (!call.convert && !PyFloat_Check(object)) return false;
  out = PyFloat_AsDouble(object);
  return converted();
}

bool load(Call&, Object* object, std::string& out) {
  Ref bytes = Ref::borrow(object);
  if (PyUnicode_Check(object)) {
    PyObject* encoded = PyUnicode_AsUTF8String(object);
    if (!converted()) return false;
    bytes = Ref::steal(encoded);
  }
  if (!PyBytes_Check(bytes.get())) return false;
  out.assign(PyBytes_AsString(bytes.get()), static_cast<std::size_t>(PyBytes_Size(bytes.get())));
  return true;
}

bool load_items(Object* sequence, std::vector<Ref>& out) {
  if (!PySequence_Check(sequence) || PyUnicode_Check(sequence) || PyBytes_Check(sequence)) return false;
  PyObject* copied = PySequence_Tuple(sequence);
  if (!converted()) return false;
  const Ref items = Ref::steal(copied);
  for (Py_ssize_t i = 0; i < PyTuple_Size(copied); ++i) out.push_back(Ref::borrow(PyTuple_GetItem(copied, i)));
  return true;
}

bool load(Call& call, Object* object, at::Scalar& out) {
  long long integer = 0;
  unsigned long long large = 0;
  if (PyBool_Check(object)) {
    out = object == Py_True;
  } else if (PyFloat_Check(object)) {
    out = PyFloat_AsDouble(object);
  } else if (PyComplex_Check(object)) {
    out = c10::complex<double>(PyComplex_RealAsDouble(object), PyComplex_ImagAsDouble(object));
  } else if (PyLong_Check(object) && load(call, object, integer)) {
    out = integer;
  } else if (PyLong_Check(object) && load(call, object, large)) {
    out = large;
  } else {
    return false;
  }
  return true;
}

bool load_pairs(Object* dictionary, Ref& out) {
  if (PyDict_Check(dictionary)) out = Ref::steal(PyDict_Items(dictionary));
  return static_cast<bool>(out);
}

Ref none() { return Ref::borrow(Py_None); }
Ref make(bool value) { return Ref::borrow(value ? Py_True : Py_False); }
Ref make(long long value) { return Ref::steal(PyLong_FromLongLong(value)); }
Ref make(unsigned long long value) { return Ref::steal(PyLong_FromUnsignedLongLong(value)); }
Ref make(double value) { return Ref::steal(PyFloat_FromDouble(value)); }

Ref make(const std::string& value) {
  return Ref::steal(PyUnicode_FromStringAndSize(value.data(), static_cast<Py_ssize_t>(value.size())));
}

Ref make_list(const std::vector<Ref>& items) {
  return fill(PyList_New(static_cast<Py_ssize_t>(items.size())), PyList_SetItem, items);
}

Ref make_tuple(const std::vector<Ref>& items) {
  return fill(PyTuple_New(static_cast<Py_ssize_t>(items.size())), PyTuple_SetItem, items);
}

Ref make_bytes(const std::string& value) {
  return Ref::steal(PyBytes_FromStringAndSize(value.data(), static_cast<Py_ssize_t>(value.size())));
}

Ref make_dictionary(const Ref& pairs) {
  return call_function(Ref::borrow(reinterpret_cast<PyObject*>(&PyDict_Type)), pairs);
}

Ref make(const at::Scalar& value) {
  if (value.isBoolean()) return make(value.toBool());
  if (value.type() == at::kUInt64) return to_python(value.to<std::uint64_t>());
  if (value.isIntegral(false)) return to_python(value.toLong());
  if (value.isFloatingPoint()) return make(value.toDouble());
  const auto number = value.to<c10::complex<double>>();
  return Ref::steal(PyComplex_FromDoubles(number.real(), number.imag()));
}

}  // namespace wheelkiln::bridge
