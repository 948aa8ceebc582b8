"""Compiles hot loops with numba, and gives them intrinsics for raw pointers, prefetching and vector stores."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import intrinsic

F = TypeVar("F", bound=Callable[..., object])

_early_kernels: list[Any] = []


def kernel(function: F) -> F:
    """Decorates a hot loop: it is compiled on first use, releases the GIL, and is cached on disk if possible.

    A kernel must not return arrays in a tuple. numba runs Python code to hand over each array, and in a tuple it does
    not look whether that raised, so Ctrl-C there becomes a SystemError. Take arrays to fill instead.
    """
    dispatcher = numba.njit(nogil=True, error_model="numpy")(function)
    with contextlib.suppress(RuntimeError):  # numba found nowhere to write its cache
        dispatcher._cache = _OptionalCache(function)  # where cache=True puts numba's own
    dispatcher.compile = _ctrl_c_postponed()(dispatcher.compile)
    return cast(F, dispatcher)


def early_kernel(function: F) -> F:
    """Decorates a kernel that nearly every loader's first batch needs, so that `load_early_kernels` finds it."""
    dispatcher = kernel(function)
    _early_kernels.append(dispatcher)
    return dispatcher


def load_early_kernels() -> None:
    """Loads those that the disk has, which takes a tenth of a second. The others are compiled when they are called."""
    numba.typeof(np.zeros(0))  # the first look at an array imports numpy.ma
    for dispatcher in _early_kernels:
        if isinstance(dispatcher._cache, _OptionalCache):
            for signature in dispatcher._cache.signatures(dispatcher.targetctx):
                dispatcher.compile(signature)


class _OptionalCache(FunctionCache):  # type: ignore[misc]
    """numba's cache on disk, where a file that cannot be read or written costs only a compilation."""

    def signatures(self, context: Any) -> list[Any]:
        """Those for which it has code for this processor."""
        try:
            keys = self._cache_file._load_index()
            return [key[0] for key in keys if key == self._index_key(key[0], context.codegen())]
        except Exception:  # loading it will meet the same fault
            return []

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            # The method of numba first imports all that compiling needs, which takes half a second.
            rtsys.initialize(context)
            return self._load_overload(signature, context)
        except Exception:  # unpickling a damaged file can raise anything
            self._remove_index()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except Exception:  # saving also reads the index
            # The index is written first, so it may now name a file with the code of an earlier version.
            self._remove_index()

    def _remove_index(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._cache_file._index_path)


@contextlib.contextmanager
def _ctrl_c_postponed() -> Iterator[None]:
    """Holds Ctrl-C back until a compilation ends.

    LLVM calls back into Python, where a KeyboardInterrupt would be printed and lost.
    """
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    frames = []
    signal.signal(signal.SIGINT, lambda _, frame: frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if frames:
            handler(signal.SIGINT, frames[0])


def inlined(function: F) -> F:
    """Decorates a helper of kernels, which is compiled into each. A call would pass its arguments through memory."""
    return cast(F, numba.njit(forceinline=True, error_model="numpy")(function))


def _pointer_to(element: Any) -> Callable[[int], Any]:
    """A function for kernels that turns an address into a pointer. Nothing checks what is read through it."""
    pointer = types.CPointer(element)

    def typed(context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(pointer))

        return pointer(types.int64), generate

    return cast(Callable[[int], Any], intrinsic(typed))


uint8s, uint16s, uint32s, int64s = map(_pointer_to, (types.uint8, types.uint16, types.uint32, types.int64))


def _prefetch(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = ir.IntType(8).as_pointer()
        number = ir.IntType(32)
        shape = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], shape)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), number(0), number(3), number(1)])

    return types.void(types.int64), generate


prefetch = cast(Callable[[int], None], intrinsic(_prefetch))
"""For kernels: asks the processor to load an address into its nearest cache. Any address is harmless."""

LANES = 8
"""How many int64 `widen` and `count_up` write at a time: a cache line, which LLVM divides among registers."""
_LINE = ir.VectorType(ir.IntType(64), LANES)


def _store_line(builder: Any, line: Any, address: Any) -> None:
    builder.store(line, builder.inttoptr(address, _LINE.as_pointer()), align=8)


def _widen(context: Any, address: Any, source: Any, start: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        narrow = ir.VectorType(context.get_value_type(source.dtype), LANES)
        first = builder.bitcast(builder.gep(arguments[1], [arguments[2]]), narrow.as_pointer())
        _store_line(builder, builder.zext(builder.load(first, align=1), _LINE), arguments[0])

    return types.void(types.int64, source, types.int64), generate


def _count_up(context: Any, address: Any, start: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        line = ir.Constant(_LINE, ir.Undefined)
        for lane in range(LANES):
            line = builder.insert_element(line, arguments[1], ir.IntType(32)(lane))
        _store_line(builder, builder.add(line, ir.Constant(_LINE, list(range(LANES)))), arguments[0])

    return types.void(types.int64, types.int64), generate


widen = cast(Callable[[int, Any, int], None], intrinsic(_widen))
"""For kernels: writes source[start:start + LANES] to an address as int64. Narrower types are taken as unsigned."""
count_up = cast(Callable[[int, int], None], intrinsic(_count_up))
"""For kernels: writes range(start, start + LANES) to an address as int64."""
