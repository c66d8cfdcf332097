"""A DLPack producer and consumer in ctypes, which can say anything and count their releases."""

import ctypes
from ctypes import (
    POINTER,
    c_char_p,
    c_int32,
    c_int64,
    c_uint8,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
    py_object,
)

READ_ONLY, IS_COPIED, PADDED = 1, 2, 4
Deleter = ctypes.CFUNCTYPE(None, c_void_p)  # calling one releases the GIL


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Legacy(ctypes.Structure):
    NAME, USED = b"dltensor", b"used_dltensor"
    _fields_ = (("tensor", DLTensor), ("context", c_void_p), ("deleter", Deleter))


class Versioned(ctypes.Structure):
    NAME, USED = b"dltensor_versioned", b"used_dltensor_versioned"
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", Deleter),
        ("flags", c_uint64),
        ("tensor", DLTensor),
    )


def _api(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


new = _api("PyCapsule_New", py_object, c_void_p, c_char_p, c_void_p)
pointer = _api("PyCapsule_GetPointer", c_void_p, py_object, c_char_p)
_rename = _api("PyCapsule_SetName", c_int32, py_object, c_char_p)
name_of = _api("PyCapsule_GetName", c_char_p, py_object)

_ALIVE = []  # an export may be released long after the test's last use of its producer


class Producer:
    """Exports the array's memory, described as float32 unless told otherwise."""

    def __init__(
        self, array, *, shape=None, strides=None, dtype=(2, 32, 1), device=(1, 0), flags=0, **fields
    ):
        self.array = array
        self.shape = array.shape if shape is None else shape
        self.strides, self.dtype, self.device, self.flags = strides, dtype, device, flags
        self.major = fields.pop("major", 1)
        self.fields = fields
        self.exports = self.releases = 0
        self.streams = []

    def _release(self, _):
        self.releases += 1

    def capsule(self, versioned=True):
        managed = Versioned(major=self.major, flags=self.flags) if versioned else Legacy()
        shape, strides = (None if s is None else (c_int64 * len(s))(*s) for s in (self.shape, self.strides))
        managed.tensor = DLTensor(
            self.array.ctypes.data, *self.device, len(self.shape), *self.dtype, shape, strides
        )
        for name, value in self.fields.items():
            setattr(managed.tensor, name, value)
        managed.deleter = deleter = Deleter(self._release)
        _ALIVE.append((managed, shape, strides, deleter))
        self.exports += 1
        return new(ctypes.addressof(managed), managed.NAME, None)

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        self.streams.append(stream)
        return self.capsule(max_version is not None)

    def __dlpack_device__(self):
        return self.device


class LegacyProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.capsule(versioned=False)


def consume(capsule):
    """Takes a capsule as a consumer does. The caller must `release` the result."""
    kind = Versioned if name_of(capsule) == Versioned.NAME else Legacy
    managed = kind.from_address(pointer(capsule, kind.NAME))
    _rename(capsule, kind.USED)
    return managed


def release(managed):
    managed.deleter(ctypes.addressof(managed))
