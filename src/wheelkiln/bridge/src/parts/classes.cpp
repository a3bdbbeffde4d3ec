// Classes and enums are ordinary Python types. An instance keeps its C++ object in a capsule.
#include <wheelkiln/bridge/classes.h>

#include "internal.h"

namespace wheelkiln::bridge {
namespace {

constexpr const char* kInstance = "wheelkiln.instance";

Script types(R"python(
import functools
import operator
from types import ModuleType


def place(scope, name, doc, members):
    is_class = isinstance(scope, type)
    names = {
        "__module__": scope.__module__ if is_class else scope.__name__,
        "__qualname__": f"{scope.__qualname__}.{name}" if is_class else name,
    }
    made = type(name, (), {**names, "__doc__": doc, **members})
    setattr(scope, name, made)
    return made


def define_class(scope, name, doc):
    def __init__(self, *arguments, **keywords):
        raise TypeError(f"{name}: No constructor defined!")

    def __reduce_ex__(self, protocol):  # or a copy would share the C++ object
        raise TypeError(f"cannot pickle {name!r} object")

    members = {"__init__": __init__, "__reduce_ex__": __reduce_ex__, "_overloads": ModuleType(name)}
    return place(scope, name, doc, {"__slots__": ("_instance", "__weakref__"), **members})


def show_method(owner, name, is_static):
    function = getattr(owner._overloads, name)
    method = functools.wraps(function)(lambda *arguments, **keywords: function(*arguments, **keywords))
    setattr(owner, name, staticmethod(function) if is_static else method)
    if name == "__eq__" and "__hash__" not in vars(owner):
        owner.__hash__ = None


def define_property(owner, name, getter, setter):
    setattr(owner, name, property(getter, setter))


def define_enum(scope, name, doc, equals_integers):
    def __init__(self, value):
        self._value = operator.index(value)

    def __eq__(self, other):
        return self._value == other._value if type(other) is made else equals_integers and self._value == other

    def name_of(self):
        return next((key for key, member in made.__members__.items() if member == self), "???")

    value = lambda self: self._value
    made = place(scope, name, doc, {
        "__slots__": ("_value",), "__members__": {}, "__init__": __init__, "__eq__": __eq__,
        "__hash__": value, "__int__": value, "__index__": value, "value": property(value), "name": property(name_of),
        "__str__": lambda self: f"{name}.{name_of(self)}",
        "__repr__": lambda self: f"<{self}: {self._value}>",
        "__reduce__": lambda self: (made, (self._value,)),
    })
    return made


def define_enumerator(owner, name, value):
    owner.__members__[name] = member = owner(value)
    setattr(owner, name, member)


def export_enumerators(owner, scope):
    for name, member in owner.__members__.items():
        setattr(scope, name, member)
)python");

bool is_of(Object* object, Object* type) {
  return type != nullptr && PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(type));
}

Ref bind(Ref type, Object*& bound) {
  bound = Ref(type).release();
  return type;
}

Ref bound_or_raise(Object* type) {
  TORCH_CHECK_TYPE(type != nullptr, "A result cannot go to Python: this module has no py::class_ or py::enum_ for it");
  return Ref::borrow(type);
}

}  // namespace

Ref define_class(Object* scope, const char* name, const char* doc, Object*& bound) {
  return bind(types.call("define_class", Ref::borrow(scope), name, doc), bound);
}

Ref define_enum(Object* scope, const char* name, const char* doc, bool equals_integers, Object*& bound) {
  return bind(types.call("define_enum", Ref::borrow(scope), name, doc, equals_integers), bound);
}

void define_method(Object* type, const char* name, std::unique_ptr<Overload> overload, bool is_static) {
  define(attribute(type, NAME("_overloads")).get(), name, std::move(overload));
  types.call("show_method", Ref::borrow(type), name, is_static);
}

void define_property(Object* type, const char* name, std::unique_ptr<Overload> getter,
                     std::unique_ptr<Overload> setter) {
  types.call("define_property", Ref::borrow(type), name, make_function(name, std::move(getter)),
             setter ? make_function(name, std::move(setter)) : none());
}

void define_enumerator(Object* type, const char* name, long long value) {
  types.call("define_enumerator", Ref::borrow(type), name, value);
}

void export_enumerators(Object* type, Object* scope) {
  types.call("export_enumerators", Ref::borrow(type), Ref::borrow(scope));
}

std::string name_of_type(Object* type) {
  return type ? text_of(attribute(type, NAME("__name__")).get()) : "a C++ type that is not bound";
}

void construct(Object* instance, Object* type, std::shared_ptr<void> value) {
  Gil gil;
  TORCH_CHECK_TYPE(is_of(instance, type) && value, "__init__ needs an instance of ", name_of_type(type));
  const auto release = [](PyObject* capsule) {
    delete static_cast<std::shared_ptr<void>*>(PyCapsule_GetPointer(capsule, kInstance));
  };
  set_attribute(instance, "_instance", Ref::steal(PyCapsule_New(new auto(std::move(value)), kInstance, release)));
}

std::shared_ptr<void> load_instance(Object* object, Object* type) {
  const Ref capsule = is_of(object, type) ? optional_attribute(object, "_instance") : Ref();
  if (!capsule || !PyCapsule_IsValid(capsule.get(), kInstance)) return nullptr;
  return *static_cast<std::shared_ptr<void>*>(PyCapsule_GetPointer(capsule.get(), kInstance));
}

Ref make_instance(Object* type, std::shared_ptr<void> value) {
  const Ref instance = call_method(bound_or_raise(type).get(), NAME("__new__"), Ref::borrow(type));
  construct(instance.get(), type, std::move(value));
  return instance;
}

bool load_enumerator(Object* object, Object* type, long long& out) {
  if (is_of(object, type)) out = integer_of(attribute(object, NAME("_value")));
  return is_of(object, type);
}

Ref make_enumerator(Object* type, long long value) { return call_function(bound_or_raise(type), value); }

}  // namespace wheelkiln::bridge
