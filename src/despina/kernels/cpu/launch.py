"""Compiling kernels with Numba, and running them on PyTorch's OpenMP threads.

A kernel is a C function of one argument, a pointer to its job: a NamedTuple of numbers and raw
addresses. Every thread runs it, and `claim` hands out work items. Compared with `numba.prange`,
that compiles several times faster, costs less to call, and cannot start a second thread pool that
competes with PyTorch's. Nothing is bounds-checked.
"""

import ctypes
import hashlib
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar, cast, get_args, get_type_hints

import numba
import torch
from numba.core import types
from numba.extending import register_jitable

from despina.kernels.cpu.recording import perform

Function = TypeVar("Function", bound=Callable[..., Any])

# No fastmath: the order of every sum is the one written. No exceptions and no heap either.
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_NUMBERS: dict[type, Any] = {
    int: (types.int64, ctypes.c_int64),
    float: (types.float64, ctypes.c_double),
}

# Looking in PyTorch's extension module finds the OpenMP runtime that it is linked with.
openmp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
if openmp_parallel:
    openmp_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    openmp_parallel.restype = None


def helper(function: Function) -> Function:
    """Make a function callable from kernels."""
    return cast(Function, register_jitable(forceinline=True, **_OPTIONS)(function))


class Kernel:
    """Decorates `def kernel(shared: Pointer[Job])`, which is compiled at its first launch."""

    def __init__(self, function: Callable[[Any], None]) -> None:
        self._function = function
        (job,) = get_args(get_type_hints(function)["shared"])
        fields = {
            name: _NUMBERS.get(kind) or (kind.__metadata__[0], ctypes.c_void_p)
            for name, kind in get_type_hints(job, include_extras=True).items()
        }
        job_type = types.BaseTuple.from_types([kind for kind, _ in fields.values()], job)
        self._signature = types.void(types.CPointer(job_type))

        class Shared(ctypes.Structure):
            _fields_ = (
                *((name, kind) for name, (_, kind) in fields.items()),
                ("items_claimed", ctypes.c_int64),
            )

        self._shared = Shared

    def launch(self, *job: float | None, parallel: bool) -> None:
        """Run to the end. `job` is its fields in order, with addresses for the pointers."""
        shared = self._shared(*job)
        call: Callable[[], object] = partial(self._call, ctypes.byref(shared))
        if parallel:
            assert openmp_parallel
            # All threads or one: OpenMP would end the threads that a smaller team leaves out.
            team = self._compiled.address, ctypes.byref(shared), torch.get_num_threads(), 0
            call = partial(openmp_parallel, *team)

        def run() -> None:
            shared.items_claimed = 0
            call()

        perform(run)

    @cached_property
    def _call(self) -> Callable[[Any], None]:
        return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._compiled.address)

    @cached_property
    def _compiled(self) -> Any:
        # Numba's cache checks only the kernel's own file, so put a digest of the rest in its name.
        self._function.__qualname__ = f"{self._function.__name__}_{_digest_of_sources()}"
        try:
            return numba.cfunc(self._signature, cache=True, **_OPTIONS)(self._function)
        except (RuntimeError, OSError):  # Neither the package's folder nor the user's is writable.
            return numba.cfunc(self._signature, **_OPTIONS)(self._function)


def _digest_of_sources() -> str:
    package = Path(__file__).parent
    sources = [*sorted(package.glob("*.py")), package.parent / "sampling.py"]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
