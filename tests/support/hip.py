"""The HIP runtime that the package uses, called directly, and tensors that live on its devices."""

import contextlib
import ctypes
import functools
import gc
from ctypes import POINTER, byref, c_int, c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_void_p

import pytest
import torch

from anymamba import _core

_TO_DEVICE, _TO_HOST = 1, 2
_NON_BLOCKING = 1
_GLOBAL_CAPTURE, _RELAXED_CAPTURE = 0, 2
_DL_ROCM = 10


@functools.cache
def library():
    return ctypes.CDLL(_core.describe_backend("hip")["path"])


def call(function, *arguments):
    status = getattr(library(), function)(*arguments)
    if status != 0:
        library().hipGetLastError()
        name = ctypes.CFUNCTYPE(ctypes.c_char_p, c_int)(("hipGetErrorName", library()))(status)
        raise RuntimeError(f"{function} failed: {name.decode()}")


def create(function, *arguments):
    """The handle that ``function`` returns through its first argument."""
    handle = c_void_p()
    call(function, byref(handle), *arguments)
    return handle


def current_device():
    ordinal = c_int()
    call("hipGetDevice", byref(ordinal))
    return ordinal.value


@contextlib.contextmanager
def on_device(ordinal):
    earlier = current_device()
    call("hipSetDevice", ordinal)
    try:
        yield
    finally:
        call("hipSetDevice", earlier)


@contextlib.contextmanager
def side_stream(ordinal=0):
    """A new stream that nothing waits for implicitly, current for `RocmTensor`s meanwhile."""
    with on_device(ordinal):
        stream = create("hipStreamCreateWithFlags", _NON_BLOCKING)
    _current_streams[ordinal] = stream.value
    try:
        yield stream
    finally:
        del _current_streams[ordinal]
        call("hipStreamDestroy", stream)


def capture(stream, work):
    """An executable graph of what ``work`` puts on ``stream``."""
    graph = c_void_p()
    gc.collect()  # freeing a tensor would end the capture
    call("hipStreamBeginCapture", stream, _GLOBAL_CAPTURE)
    try:
        work()
    finally:
        call("hipStreamEndCapture", stream, byref(graph))
    return create("hipGraphInstantiate", graph, None, None, c_size_t(0))


class _DLTensor(ctypes.Structure):
    _fields_ = (
        *(("data", c_void_p), ("device_type", c_int32), ("device_id", c_int32), ("ndim", c_int32)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_size_t)),
    )


_current_streams = {}


@ctypes.CFUNCTYPE(c_int, ctypes.py_object, POINTER(_DLTensor))
def _describe(tensor, description):
    description[0] = tensor.description
    return 0


@ctypes.CFUNCTYPE(c_int, c_int, c_int32, POINTER(c_void_p))
def _current_stream(device_type, ordinal, stream):
    stream[0] = _current_streams.get(ordinal) if device_type == _DL_ROCM else None
    return 0


# DLPackExchangeAPI: version 1.2, no earlier table, three functions that we never call, and ours.
_TABLE = (c_void_p * 7)(
    1 | 2 << 32, *[None] * 4, *(ctypes.cast(f, c_void_p) for f in (_describe, _current_stream))
)
_CAPSULE_NAME = b"dlpack_exchange_api"
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def _dtype_code(dtype):
    others = 5 if dtype.is_complex else 2 if dtype.is_floating_point else 0
    return {torch.bfloat16: 4, torch.bool: 6}.get(dtype, others)


class RocmTensor:
    """A device copy of a host tensor's storage, which exports itself as ROCm torch would."""

    __dlpack_c_exchange_api__ = _new_capsule(_TABLE, _CAPSULE_NAME, None)

    def __init__(self, host, ordinal=0, copy=True):
        self.host, self.ordinal, self._scratch = host.detach(), ordinal, []
        storage = host.untyped_storage()
        self._bytes = c_size_t(storage.nbytes())
        with on_device(ordinal):
            self._address = create("hipMalloc", self._bytes)
            if copy:
                source = c_void_p(storage.data_ptr())
                call("hipMemcpy", self._address, source, self._bytes, _TO_DEVICE)
        axes = c_int64 * host.ndim
        self.description = _DLTensor(
            *(self.data_ptr(), _DL_ROCM, ordinal, host.ndim),
            *(
                _dtype_code(host.dtype),
                8 * host.itemsize,
                1,
                axes(*host.shape),
                axes(*host.stride()),
            ),
        )

    def __del__(self):
        call("hipFree", self._address)

    def data_ptr(self):
        return self._address.value + self.host.storage_offset() * self.host.itemsize

    def new_empty(self, elements):
        """Kept with this tensor, in place of an allocator that frees in stream order."""
        mode = c_int(_RELAXED_CAPTURE)  # as torch's allocator does, to allocate during a capture
        call("hipThreadExchangeStreamCaptureMode", byref(mode))
        self._scratch.append(RocmTensor(self.host.new_empty(elements), self.ordinal, copy=False))
        call("hipThreadExchangeStreamCaptureMode", byref(mode))
        return self._scratch[-1]

    def cpu(self):
        """What the device holds now. Waits for no side stream."""
        storage = torch.UntypedStorage(self._bytes.value)
        with on_device(self.ordinal):
            call("hipMemcpy", c_void_p(storage.data_ptr()), self._address, self._bytes, _TO_HOST)
        layout = self.host.storage_offset(), self.host.shape, self.host.stride()
        return self.host.new_empty(0).set_(storage, *layout)


class Replay:
    """The last native call that ``work`` makes on host tensors, again on `RocmTensor`s."""

    def __init__(self, work, ordinal=0):
        run = _core.run

        def record(operator, caller, arguments, dispatched):
            self.operator, self.expected = operator, arguments
            self.arguments = [
                RocmTensor(value, ordinal) if torch.is_tensor(value) else value
                for value in arguments
            ]
            return run(operator, caller, arguments, dispatched)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_core, "run", record)
            patch.setattr(_core, "run_into_new", lambda *_: None)
            work()

    def launch(self):
        _core.run(self.operator, "replay", tuple(self.arguments), True)

    def is_done(self):
        pairs = zip(self.arguments, self.expected, strict=True)
        return all(ours.cpu().equal(theirs) for ours, theirs in pairs if torch.is_tensor(theirs))
