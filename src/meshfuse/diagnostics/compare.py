"""`meshfuse.compare`: eager, stock `torch.compile` and meshfuse on the user's own model."""

import copy
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from meshfuse.compiler.options import inductor_options, read_options
from meshfuse.diagnostics.calling import (
    caller,
    check_call,
    copied,
    owner_of,
    tensors_of,
    undisturbed,
)
from meshfuse.diagnostics.measure import (
    Step,
    extra_bytes,
    is_accurate,
    median_milliseconds,
    relative_errors,
    synchronize,
)
from meshfuse.diagnostics.shortage import ShortageError, attempt, release_memory
from meshfuse.tables import text_table


@dataclass(frozen=True)
class Measurement:
    milliseconds: float  # the median step
    peak_bytes: int  # with the arguments and parameters
    compile_seconds: float  # the first step less a usual one; PyTorch's disk caches count
    error: float | None  # the largest relative L2 error; None if the model draws random numbers

    @property
    def out_of_memory(self) -> bool:
        """Whether the step did not fit, so that there are no figures."""
        return math.isnan(self.milliseconds)


_OUT_OF_MEMORY = Measurement(math.nan, 0, math.nan, None)


@dataclass(frozen=True)
class Comparison:
    """The result of `meshfuse.compare`. Prints as a table."""

    eager: Measurement
    stock: Measurement
    meshfuse: Measurement
    backward: bool  # whether a step includes the gradients
    reference: str  # what the errors are measured against
    from_eager: float | None  # the largest relative L2 distance of our results from eager's
    accurate: bool | None  # whether every error of ours is at most twice eager's plus epsilon

    @property
    def speedup(self) -> float:
        """Stock's time over ours; NaN if stock ran out of memory."""
        return self.stock.milliseconds / self.meshfuse.milliseconds

    def _cells(self, result: Measurement) -> tuple[str, ...]:
        if result.out_of_memory:
            return "-", "-", "out of memory", "-", "-"
        speed = self.stock.milliseconds / result.milliseconds
        return (
            f"{result.milliseconds:.3f} ms",
            "-" if self.stock.out_of_memory else f"{speed:.2f}x",
            f"{result.peak_bytes / 2**20:,.1f} MiB",
            "-" if result is self.eager else f"{result.compile_seconds:.1f} s",
            "-" if result.error is None else f"{result.error:.1e}",
        )

    def __str__(self) -> str:
        named = {"eager": self.eager, "torch.compile": self.stock, "meshfuse": self.meshfuse}
        rows = [(name, *self._cells(result)) for name, result in named.items()]
        headings = ("", "Step", "Speed", "Peak memory", "Compile", "Error")
        step = "forward and backward" if self.backward else "forward only"
        return f"{text_table(headings, rows)}\nA step is {step}. Errors: {self.reference}."


class Method(NamedTuple):
    """Which reference the errors are taken against, and what happens when memory is short."""

    widest: torch.dtype = torch.float64  # the first dtype to try
    # Whether autocast and TF32 may be switched off, to get a float32 reference. That is only
    # right for a model that does not switch them on itself.
    float32_without_autocast: bool = False
    needs_reference: bool = False  # whether to raise if memory is too short for every reference
    # The variants that are left out if they run out of memory. Any other raises then.
    dispensable: tuple[str, ...] = ()


class Measured(NamedTuple):
    comparison: Comparison
    peers: dict[str, Measurement]  # the variants other than stock and ours
    steps: dict[str, Step]  # what was timed, by variant
    device: torch.device


def _sources(outputs: Sequence[Tensor], arguments: Sequence[Tensor]) -> list[Tensor]:
    """What gradients are taken for: the arguments, then the other leaves as they are met."""
    sources = {id(tensor): tensor for tensor in arguments if tensor.requires_grad and outputs}
    seen = {tensor.grad_fn for tensor in arguments}
    pending = [output.grad_fn for output in outputs]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            if (leaf := getattr(node, "variable", None)) is not None:
                sources[id(leaf)] = leaf
            pending += [following for following, _ in node.next_functions]
    return list(sources.values())


def _gradients(
    outputs: Sequence[Tensor], sources: Sequence[Tensor], cotangents: Sequence[Tensor], device: str
) -> Sequence[Tensor]:
    casting = torch.is_autocast_enabled(device)  # backward belongs outside it
    with torch.autocast(device, enabled=False) if casting else nullcontext():
        return torch.autograd.grad(outputs, sources, cotangents, materialize_grads=True)


def first_step(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    """Run a step for the sake of compiling it. Unlike a timed step, it needs no eager run first."""
    flowing = [output for output in tensors_of(caller(args, kwargs)(function)) if output.grad_fn]
    if sources := _sources(flowing, tensors_of((args, kwargs))):
        _gradients(flowing, sources, [*map(torch.randn_like, flowing)], flowing[0].device.type)


class _Work:
    """One step: the outputs, then the gradients for fixed random cotangents. `.grad` is not set."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        cotangents: Sequence[Tensor] | None = None,
    ) -> None:
        self.args, self.kwargs = args, kwargs
        self._call = caller(args, kwargs)
        outputs = tensors_of(self._call(function))
        self.flowing = [at for at, output in enumerate(outputs) if output.grad_fn]
        flowing = [outputs[at] for at in self.flowing]
        self.sources = _sources(flowing, tensors_of((args, kwargs)))
        if cotangents is None:
            with torch.random.fork_rng(devices=[t.device for t in flowing if t.is_cuda]):
                cotangents = [torch.randn_like(output) for output in flowing]
        self.cotangents = [
            c.to(output.dtype) for c, output in zip(cotangents, flowing, strict=True)
        ]
        self.device = next((t.device for t in outputs if t.is_cuda), torch.device("cpu"))
        self.output_count = len(outputs)

    def __call__(self, function: Callable[..., Any]) -> list[Tensor]:
        outputs = tensors_of(self._call(function))
        grads: Sequence[Tensor] = ()
        if self.sources:
            flowing = [outputs[at] for at in self.flowing]
            grads = _gradients(flowing, self.sources, self.cotangents, self.device.type)
        return [*outputs, *grads]


def _widened(function: Any, work: _Work, wide_dtype: torch.dtype) -> list[Tensor]:
    def widen(tensor: Tensor) -> Tensor:
        dtype = wide_dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(dtype, copy=True).requires_grad_(tensor.requires_grad)

    given = (work.args, work.kwargs)
    wide = {id(tensor): widen(tensor) for tensor in tensors_of(given)}  # one passed twice stays one
    args, kwargs = copied(given, lambda tensor: wide[id(tensor)])
    if (module := owner_of(function)) is not None:
        twin: nn.Module = copy.deepcopy(module).to(wide_dtype)
        function = twin if function is module else getattr(twin, function.__name__)
    with undisturbed(function, args, kwargs):
        exact = _Work(function, args, kwargs, work.cotangents)
    return [result.detach() for result in exact(function)]


@contextmanager
def _true_float32(device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            stack.callback(torch.set_float32_matmul_precision, precision)
            torch.set_float32_matmul_precision("highest")
        yield


def _reference_dtypes(function: Any, work: _Work, method: Method) -> list[torch.dtype]:
    """The dtypes that are more exact than the step, widest first."""
    module = owner_of(function)
    held = [
        *tensors_of((work.args, work.kwargs)),
        *(module.parameters() if module is not None else ()),
    ]
    sizes = {tensor.element_size() for tensor in held if tensor.is_floating_point()}
    casting = torch.is_autocast_enabled(work.device.type)
    if method.float32_without_autocast:
        is_narrow = sizes == {2} or casting or torch.get_float32_matmul_precision() != "highest"
    else:
        is_narrow = sizes == {2} and not casting  # autocast would narrow the copy again
    if not is_narrow:
        return [torch.float64]
    return [d for d in (torch.float64, torch.float32) if d.itemsize <= method.widest.itemsize]


def _reference(function: Any, work: _Work, method: Method) -> tuple[list[Tensor], str, bool]:
    """Results to measure errors against, their description, and whether they are more exact."""
    causes, dtypes = [], _reference_dtypes(function, work, method)
    for dtype in dtypes:
        name = str(dtype).removeprefix("torch.")
        try:
            with _true_float32(work.device) if method.float32_without_autocast else nullcontext():
                return _widened(function, work, dtype), f"relative L2, against {name}", True
        except RuntimeError as error:  # from the user's code alone: fixed dtypes, or out of memory
            is_last_hope = method.needs_reference and dtype == dtypes[-1]
            if is_last_hope and isinstance(error, torch.OutOfMemoryError):
                raise
            causes.append(f"in {name}: " + str(error).partition("\n")[0][:100])
    return work(function), f"relative L2, against eager ({causes[0]})", False


def _epsilon(results: Sequence[Tensor], device: torch.device) -> float:
    dtypes = {result.dtype for result in results if result.is_floating_point()}
    if torch.is_autocast_enabled(device.type) and dtypes != {torch.float64}:
        dtypes.add(torch.get_autocast_dtype(device.type))
    return max([1e-12, *(torch.finfo(dtype).eps for dtype in dtypes)])


def _random_state() -> list[list[int]]:
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return [state.tolist() for state in (torch.get_rng_state(), *on_gpus)]


def compare(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
) -> Comparison:
    """Measure `fn(*args, **kwargs)` eagerly, under stock `torch.compile` and under meshfuse.

    A step includes the backward pass if any output needs a gradient, so call this under
    `torch.no_grad()` to measure inference. Inductor's `options` go to both compilers. Errors are
    taken against a float64 copy of the model where one runs, else a float32 copy of one in half
    precision, and otherwise against eager. If eager or stock runs out of memory, the others are
    still measured. State is left as `explain` leaves it.
    """
    function = check_call(fn, args, kwargs)
    read_options(None, options)
    torch.compiler.reset()
    try:
        variants, method = compile_both(function, options), Method(dispensable=("eager", "stock"))
        return measure_variants(function, variants, args, kwargs or {}, method).comparison
    finally:
        torch.compiler.reset()


def compile_both(
    function: Callable[..., Any], options: Mapping[str, Any] | None
) -> dict[str, Callable[..., Any]]:
    return {
        "stock": torch.compile(function, options=inductor_options(options)),
        "ours": torch.compile(function, backend="meshfuse", options=dict(options or {})),
    }


def measure_variants(
    function: Callable[..., Any],
    variants: Mapping[str, Callable[..., Any]],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    method: Method,
) -> Measured:
    """Check and time `function` and its `variants`: those of `compile_both`, and any others."""
    remaining, first_seconds = {"eager": function, **variants}, dict[str, list[float]]()
    with undisturbed(function, args, kwargs) as restore:
        while True:
            try:
                return _measure(
                    remaining, _Setting(function, args, kwargs, method, restore, first_seconds)
                )
            except ShortageError as shortage:
                del remaining[shortage.variant]
            release_memory()  # only here, since the exception held the failed step's tensors
            restore()


class _Setting(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    method: Method
    restore: Callable[[], None]
    # The time of each variant's untimed steps. It is kept when the measurement starts again.
    first_seconds: dict[str, list[float]]

    def attempt(self, name: str, step: Step) -> Any:
        return attempt(name, step) if name in self.method.dispensable else step()

    def compile_seconds(self, name: str, milliseconds: float) -> float:
        return sum(max(seconds - milliseconds / 1e3, 0.0) for seconds in self.first_seconds[name])

    def first_call(self, name: str, step: Step, device: torch.device) -> Any:
        """Run a step that may compile, and note its time."""
        self.restore()
        synchronize(device)
        start = time.perf_counter()
        result = self.attempt(name, step)
        synchronize(device)
        self.first_seconds.setdefault(name, []).append(time.perf_counter() - start)
        return result


def _measure(variants: Mapping[str, Callable[..., Any]], setting: _Setting) -> Measured:
    function, args, kwargs, method, *_ = setting
    state, has_eager = _random_state(), "eager" in variants
    lead = "eager" if has_eager else "ours"
    work = setting.first_call(
        lead, lambda: _Work(variants[lead], args, kwargs), torch.device("cpu")
    )
    is_random = _random_state() != state
    if not work.output_count:
        raise ValueError("fn returned no tensors, so there is nothing to compare")
    setting.restore()
    exact, reference, is_exact = None, "not measured, because eager ran out of memory", False
    if has_eager:  # without it, a wider copy would not fit either
        exact, reference, is_exact = setting.attempt(
            "eager", lambda: _reference(function, work, method)
        )
    if is_random:
        exact, reference = None, "not measured, because the model draws random numbers"

    errors: dict[str, list[float]] = {}
    eager_results = from_eager = None
    for name, variant in variants.items():
        results = setting.first_call(name, functools.partial(work, variant), work.device)
        errors[name] = [] if exact is None else relative_errors(results, exact)
        if name == "eager" and not is_random:
            eager_results = [result.detach().clone() for result in results]
        elif name == "ours":
            from_eager = max(relative_errors(results, eager_results)) if eager_results else None
            epsilon = _epsilon(results, work.device)
        del results
    del exact, eager_results

    steps: dict[str, Step] = {
        name: functools.partial(setting.attempt, name, functools.partial(work, variant))
        for name, variant in variants.items()
    }
    # Eager is the slowest by far, and no speed is stated against it, so one round is enough.
    times = median_milliseconds([steps["eager"]], work.device, rounds=1) if has_eager else []
    times += median_milliseconds([*steps.values()][has_eager:], work.device)
    module = owner_of(function)
    held = [*tensors_of((args, kwargs)), *work.sources, *work.cotangents]
    held += [*module.parameters(), *module.buffers()] if module is not None else []
    resident = sum(tensor.nbytes for tensor in set(held) if tensor.layout == torch.strided)
    measurements = {
        name: Measurement(
            milliseconds,
            resident + extra_bytes(step, work.device),
            0.0 if name == "eager" else setting.compile_seconds(name, milliseconds),
            max(errors[name], default=None),
        )
        for (name, step), milliseconds in zip(steps.items(), times, strict=True)
    }
    is_judged = is_exact and not is_random
    accurate = is_accurate(errors["eager"], errors["ours"], epsilon) if is_judged else None
    eager, stock, ours = (measurements.pop(n, _OUT_OF_MEMORY) for n in ("eager", "stock", "ours"))
    comparison = Comparison(eager, stock, ours, bool(work.sources), reference, from_eager, accurate)
    return Measured(comparison, measurements, steps, work.device)
