"""The array context."""

import functools
import importlib
import itertools
import os
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from arraycontext import (
    ArrayContext,
    NumpyArrayContext,
    rec_map_array_container,
    with_array_context,
)

from meshfuse.arraycontext import containers, functions
from meshfuse.arraycontext.array import NUMBERS, TorchArray, TracedNumber
from meshfuse.arraycontext.buffers import HostArray
from meshfuse.arraycontext.exchange import Communicator
from meshfuse.arraycontext.group import choose_device
from meshfuse.arraycontext.namespace import Namespace
from meshfuse.arraycontext.program import Backend, Program, compile_trace, signature
from meshfuse.arraycontext.tracing import concrete, current_trace

MANY_PROGRAMS = 16


class TorchArrayContext(ArrayContext):  # type: ignore[misc]
    """Runs array operations in PyTorch, and compiles functions with the meshfuse backend.

    `comm` is an mpi4py communicator, for a mesh that is spread over its ranks. `device` is by
    default a GPU of this rank's own, or the CPU if there is none.
    """

    array_types = (TorchArray,)
    permits_inplace_modification = False
    supports_nonscalar_broadcasting = True
    permits_advanced_indexing = True
    _backend: Backend = staticmethod(compile_trace)

    def __new__(cls, comm: Any = None, device: Any = None) -> "TorchArrayContext":
        kind: Any = cls
        return object.__new__(kind if comm is None else _distributed(kind))

    def __init__(self, comm: Any = None, device: torch.device | str | None = None) -> None:
        super().__init__()
        if comm is not None and not isinstance(comm, Communicator):
            if not hasattr(comm, "Isend"):
                raise TypeError(f"comm must be an mpi4py communicator or None, got {comm!r}")
            device = choose_device(device, comm)
            comm = Communicator(comm, device)
        self.device = choose_device(device)
        self.mpi_communicator: Communicator | None = comm

    def _get_fake_numpy_namespace(self) -> Namespace:
        return Namespace(self)

    def clone(self) -> "TorchArrayContext":
        return type(self)(self.mpi_communicator, self.device)

    def from_numpy(self, array: Any) -> Any:
        def convert(leaf: Any) -> TorchArray:
            comm = self.mpi_communicator
            if comm and (value := comm.received(leaf)) is not None:
                return TorchArray(value)
            if isinstance(leaf, HostArray):
                return leaf.on_device()
            if isinstance(leaf, TracedNumber):
                return TorchArray(leaf.value)
            if not isinstance(leaf, (np.ndarray, *NUMBERS)):
                raise TypeError(f"from_numpy takes NumPy arrays and numbers, got {type(leaf)}")
            return TorchArray.from_numpy(leaf, self.device)

        return with_array_context(rec_map_array_container(convert, array), self)

    def to_numpy(self, array: Any) -> Any:
        def convert(leaf: TorchArray) -> Any:
            if current_trace() and not isinstance(leaf.value, torch.Tensor):
                return HostArray(leaf.shape, leaf.dtype, leaf.value)
            return leaf.to_numpy()

        return with_array_context(_map_arrays(convert, array, "to_numpy"), None)

    def freeze(self, array: Any) -> Any:
        return with_array_context(_map_arrays(TorchArray.copy, array, "freeze"), None)

    def thaw(self, array: Any) -> Any:
        def here(leaf: TorchArray) -> TorchArray:
            if leaf.device == self.device:
                return leaf.copy()
            return TorchArray(concrete(leaf.value, "a move to another device").to(self.device))

        return with_array_context(_map_arrays(here, array, "thaw"), self)

    def tag(self, tags: Any, array: Any) -> Any:
        return array

    def tag_axis(self, iaxis: int, tags: Any, array: Any) -> Any:
        return array

    def einsum(self, spec: str, *args: Any, arg_names: Any = None, tagged: Any = ()) -> TorchArray:
        return functions.einsum(spec, args, self.device)

    def sparse_matmul(self, x1: Any, x2: Any) -> Any:
        if not hasattr(x1, "row_starts"):
            raise TypeError(f"the matrix must come from make_csr_matrix, got {type(x1)}")
        matrix = x1.elem_values, x1.elem_col_indices, x1.row_starts
        return _map_arrays(functools.partial(functions.csr_product, *matrix), x2, "sparse_matmul")

    @functools.cached_property
    def _host(self) -> Any:
        host = NumpyArrayContext()
        host.transform_loopy_program = lambda kernel: kernel  # the default only adds a warning
        return host

    def call_loopy(self, t_unit: Any, **kwargs: Any) -> dict[str, TorchArray]:
        """On the host, as C. meshmode and grudge need this only while they set up."""
        for name, value in kwargs.items():
            if isinstance(value, TorchArray):
                concrete(value.value, "call_loopy")
                kwargs[name] = value.to_numpy()
        results = self._host.call_loopy(t_unit, **kwargs)
        return {name: TorchArray.from_numpy(value, self.device) for name, value in results.items()}

    def compile(self, f: Callable[..., Any]) -> Callable[..., Any]:
        """`f` is traced and compiled at its first call with each set of shapes and dtypes."""
        # By the arguments' structure, and then by their shapes.
        programs: dict[Hashable, dict[Hashable, tuple[Program, Any]]] = {}
        built = itertools.count()

        def build(arguments: Any, leaves: list[Any], is_local: bool) -> tuple[Program, Any]:
            results = []

            def on_leaves(stand_ins: list[TorchArray]) -> list[Any]:
                args, kwargs = containers.rebuild(arguments, iter(stand_ins))
                results.append(f(*args, **kwargs))
                return containers.leaves_of(results)

            comm = self.mpi_communicator
            program = Program(on_leaves, leaves, self.device, self._backend, comm, is_local)
            return program, results[0]

        @functools.wraps(f)
        def compiled(*args: Any, **kwargs: Any) -> Any:
            if current_trace() or os.environ.get("TORCH_COMPILE_DISABLE") == "1":
                return f(*args, **kwargs)
            leaves: list[Any] = []
            alike = programs.setdefault(containers.flatten((args, kwargs), leaves), {})
            if (key := signature(leaves)) not in alike:
                if next(built) == MANY_PROGRAMS:
                    warnings.warn(
                        f"compiling {getattr(f, '__name__', f)} yet again: each shape and each "
                        "value of an argument that is no array or number needs its own program",
                        stacklevel=2,
                    )
                # Two boundaries may have one shape on other ranks, which then trace only once.
                is_local = any(program.is_local for program, _ in alike.values())
                alike[key] = build((args, kwargs), leaves, is_local)
                # Tracing may have filled a setting's cached properties.
                programs.setdefault(containers.flatten((args, kwargs), []), alike)
            program, template = alike[key]
            return containers.rebuild(template, iter(program(leaves)))

        return compiled


def _map_arrays(function: Callable[[TorchArray], Any], container: Any, name: str) -> Any:
    def convert(leaf: Any) -> Any:
        if isinstance(leaf, TorchArray):
            return function(leaf)
        if not isinstance(leaf, NUMBERS):
            raise TypeError(f"{name} takes this context's arrays and numbers, got {type(leaf)}")
        return leaf

    return rec_map_array_container(convert, container)


@functools.cache
def _distributed(cls: Any) -> Any:
    """grudge communicates only through instances of its own base class."""
    base = importlib.import_module("grudge.array_context").MPIBasedArrayContext
    return cls if issubclass(cls, base) else type(cls)(cls.__name__, (cls, base), {})
