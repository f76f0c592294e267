# Calling a method that takes no arguments. One that is written in C is called directly, because Python's
# checks on the way to it take as long as a simple one itself.

from cpython.object cimport Py_TYPE, PyObject, PyTypeObject


cdef extern from "Python.h":
    ctypedef object (*Function "PyCFunction")(PyObject* self, PyObject* unused)

    ctypedef struct PyMethodDef:
        Function ml_meth
        int ml_flags

    ctypedef struct PyMethodDescrObject:
        PyMethodDef* d_method

    PyTypeObject PyMethodDescr_Type
    enum: METH_NOARGS


cdef inline Function function_of(method, tuple types) except? NULL:
    """The C function of an unbound method, if it has one that suits objects of all these types."""
    if Py_TYPE(method) != &PyMethodDescr_Type:
        return NULL
    for each in types:
        if not issubclass(each, method.__objclass__):
            return NULL
    cdef PyMethodDef* definition = (<PyMethodDescrObject*>method).d_method
    return definition.ml_meth if definition.ml_flags == METH_NOARGS else <Function>NULL


cdef inline object call_method(method, Function function, instance):
    return method(instance) if function == NULL else function(<PyObject*>instance, NULL)
