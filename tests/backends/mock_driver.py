"""A driver library for `backends.gpu.driver` to call, with a real one's C prototypes and rules.

A stream does nothing until it is waited for, so the host gains nothing from work that it has only
queued. A launch runs the kernel's loop IR in the interpreter.
"""

import ctypes
import itertools
import threading
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from types import SimpleNamespace

import numpy as np

from tilework.lower.interpreter import interpret
from tilework.lower.loops import Memory

OUT_OF_MEMORY, ILLEGAL_ADDRESS, UNKNOWN = 2, 700, 999
Handle, Address, Result = c_void_p, c_uint64, POINTER(c_uint64)


def prototype(*parameters):
    def mark(method):
        method.parameters = parameters
        return method

    return mark


class MockDriver:
    """`library` has a method for each entry of `names`, under the name that this gives it.

    `functions` gives the loop IR for a code object. `calls` lists the methods that were called, and
    `mistakes` what a real driver would have refused.
    """

    def __init__(self, names, capacity=64 << 20):
        self.capacity, self.functions, self.calls, self.mistakes = capacity, {}, [], []
        self.launches, self.failure = [], 0
        # By address, and by handle.
        self.allocations, self.pinned, self.objects = {}, {}, {}
        self._handles, self._lock = itertools.count(1 << 40), threading.RLock()
        self.library = SimpleNamespace(**{name: self.export(call) for call, name in names.items()})

    def export(self, call):
        method = getattr(self, call)

        def function(*arguments):
            with self._lock:
                self.calls.append(call)
                try:
                    self.check_context(call)
                    return method(*arguments) or 0
                except Exception as error:
                    self.mistakes.append((call, error))
                    return UNKNOWN

        # Like a library's function, it has no prototype until its user gives it one.
        callback = CFUNCTYPE(c_int, *method.parameters)(function)
        exported = CFUNCTYPE(c_int)(ctypes.cast(callback, c_void_p).value)
        exported.argtypes, exported.callback = None, callback
        return exported

    def check_context(self, call):
        """Fail if the calling thread has not chosen its device, and `call` needs that."""

    def live(self, kind):
        return [each for each in self.objects.values() if each.kind == kind]

    def _create(self, result, kind, **fields):
        result[0] = handle = next(self._handles)
        self.objects[handle] = SimpleNamespace(kind=kind, **fields)

    def get(self, handle, kind):
        assert self.objects[handle].kind == kind
        return self.objects[handle]

    def _destroy(self, handle, kind):
        self.get(handle, kind)
        del self.objects[handle]

    def _reserve(self, blocks, result, nbytes):
        assert nbytes
        padded = np.full(nbytes + 256, 0xFF, np.uint8)
        block = padded[-padded.ctypes.data % 256 :][:nbytes]
        result[0], blocks[block.ctypes.data] = block.ctypes.data, block

    def _bytes(self, blocks, address, nbytes=None):
        (rest,) = [
            x[address - at :] for at, x in blocks.copy().items() if 0 <= address - at < len(x)
        ]
        assert len(rest) >= (nbytes or 0)
        return rest[:nbytes]

    def _queue_copy(self, targets, to, sources, start, nbytes, stream):
        ends = self._bytes(targets, to, nbytes), self._bytes(sources, start, nbytes)
        self.get(stream, "stream").work.append(lambda: np.copyto(*ends))

    @prototype(Result, c_size_t)
    def allocate(self, result, nbytes):
        if nbytes + sum(map(len, self.allocations.copy().values())) > self.capacity:
            return OUT_OF_MEMORY
        return self._reserve(self.allocations, result, nbytes)

    @prototype(Address)
    def free(self, address):
        del self.allocations[address]

    @prototype(Result, c_size_t, c_uint)
    def allocate_pinned(self, result, nbytes, flags):
        self._reserve(self.pinned, result, nbytes)

    @prototype(Address)
    def free_pinned(self, address):
        del self.pinned[address]

    @prototype(Address, Address, c_size_t, Handle)
    def upload(self, to, start, nbytes, stream):
        self._queue_copy(self.allocations, to, self.pinned, start, nbytes, stream)

    @prototype(Address, Address, c_size_t, Handle)
    def download(self, to, start, nbytes, stream):
        self._queue_copy(self.pinned, to, self.allocations, start, nbytes, stream)

    @prototype(Address, Address, c_size_t, Handle)
    def copy(self, to, start, nbytes, stream):
        self._queue_copy(self.allocations, to, self.allocations, start, nbytes, stream)

    @prototype(Result, c_uint)
    def create_stream(self, result, flags):
        self._create(result, "stream", work=[], flags=flags, mode=None)

    @prototype(Handle)
    def destroy_stream(self, stream):
        self._destroy(stream, "stream")

    @prototype(Handle)
    def synchronize(self, handle):
        stream = self.get(handle, "stream")
        assert stream.mode is None
        while stream.work:
            stream.work.pop(0)()
        return self.failure

    @prototype(Result, c_void_p)
    def load_module(self, result, image):
        (function, *_) = [f for code, f in self.functions.items() if _starts_with(image, code)]
        self._create(result, "module", function=function)

    @prototype(Handle)
    def unload_module(self, module):
        self._destroy(module, "module")

    @prototype(Result, Handle, c_char_p)
    def get_function(self, result, module, name):
        self._create(result, "function", module=module, name=name)

    @prototype(Handle, *[c_uint] * 7, Handle, POINTER(POINTER(c_uint64)), c_void_p)
    def launch(self, handle, *rest):
        grid, group, (shared_bytes, stream, words, extra) = rest[:3], rest[3:6], rest[6:]
        kernel = self.get(handle, "function")
        function = self.get(kernel.module, "module").function
        assert min(grid) > 0 and group == (function.threads, 1, 1) and extra is None
        parameters = [function.flag, *function.parameters]
        values = [words[i][0] for i in range(len(parameters))]
        self.launches.append(SimpleNamespace(kernel=kernel, grid=grid, shared_bytes=shared_bytes))

        def run():
            self.get(kernel.module, "module")
            arguments = [
                self._bytes(self.allocations, value) if isinstance(parameter, Memory) else value
                for parameter, value in zip(parameters, values, strict=True)
            ]
            interpret(function, arguments)

        self.get(stream, "stream").work.append(run)

    @prototype(Handle, c_int)
    def begin_capture(self, handle, mode):
        stream = self.get(handle, "stream")
        assert stream.mode is None and not stream.work
        stream.mode = mode

    @prototype(Handle, Result)
    def end_capture(self, handle, result):
        stream = self.get(handle, "stream")
        assert stream.mode is not None
        self._create(result, "graph", work=stream.work, mode=stream.mode)
        stream.work, stream.mode = [], None

    @prototype(Handle)
    def destroy_graph(self, graph):
        self._destroy(graph, "graph")

    @prototype(Result, Handle, c_uint64)
    def instantiate(self, result, handle, flags):
        graph = self.get(handle, "graph")
        self._create(result, "instance", work=graph.work, mode=graph.mode)

    @prototype(Handle)
    def destroy_instance(self, instance):
        self._destroy(instance, "instance")

    @prototype(Handle, Handle)
    def launch_instance(self, instance, stream):
        self.get(stream, "stream").work += self.get(instance, "instance").work


def _starts_with(address, code):
    """It reads no further than the first byte that differs, since the image may be the shorter."""
    image = ctypes.cast(address, POINTER(ctypes.c_uint8))
    return all(image[i] == byte for i, byte in enumerate(code))
