"""Turning PyTorch calls into formulas for one entry of their result.

A call runs on `meta` tensors under a dispatch mode, which sees the ATen operators that it is made
of. So `@`, `matmul` and `einsum` are all views around a `bmm`, and need no code of their own.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from meshfuse import internals
from meshfuse.rows.elements.scalars import INDICES, Scalars, Term
from meshfuse.rows.program import UnsupportedError, Value
from meshfuse.rows.recorder import Recorder, Row

MAX_UNROLLED = 16  # terms of a sum, or pieces of a `cat`, that are written out one by one
MAX_DIRECTIONS = 3
_COPIES = frozenset("_to_copy clone lift_fresh".split())
_VIEWS = frozenset(
    """
    _unsafe_view alias diagonal expand permute select slice split split_with_sizes squeeze t
    transpose unbind unfold unsqueeze view
    """.split()
)
_FILLED = {"zeros": 0, "ones": 1, "full": None, "scalar_tensor": None}
_REDUCTIONS = {"sum": "add", "mean": "add", "amax": "maximum", "amin": "minimum"}
_GATHERS = ("index", "_unsafe_index")

Indices: TypeAlias = tuple[int, ...]
# From an index for each axis to the value of that entry. All are positions in the program.
Formula: TypeAlias = Callable[[Any, Indices], int]


def _broadcast(formula: Formula, shape: Sequence[int]) -> Formula:
    def entry(program: Scalars, at: Indices) -> int:
        own = zip(at[len(at) - len(shape) :], shape, strict=True)
        return formula(program, tuple(i if size != 1 else program.index(0) for i, size in own))

    return entry


def _constant(number: float) -> Formula:
    return lambda program, _: program.constant(number)


def _total(program: Scalars, terms: Sequence[int], op: str = "add") -> int:
    return functools.reduce(functools.partial(program.pointwise, op), terms)


def concatenated(pieces: Sequence[tuple[Formula, int]], axis: int) -> Formula:
    """Each piece comes with its length. All that the index may reach are computed."""
    starts = [0, *itertools.accumulate(length for _, length in pieces)]

    def entry(program: Scalars, at: Indices) -> int:
        (low, high), value = program.ranges[at[axis]], None
        for (piece, length), start in zip(pieces, starts, strict=False):
            if length and start <= high and start + length > low:
                inside = program.clamp(at[axis], start, length)
                own = piece(program, (*at[:axis], inside, *at[axis + 1 :]))
                if value is not None:
                    is_earlier = program.scalar("lt", at[axis], program.index(start))
                    own = program.scalar("where", is_earlier, value, own)
                value = own
        assert value is not None
        return value

    return entry


def scattered(base: Formula, rows: Formula, writers: Formula, count: int, axis: int) -> Formula:
    """`index_copy` as a gather. `writers` has the row that each slot takes, or -1 for none."""

    def entry(program: Scalars, at: Indices) -> int:
        writer = writers(program, (at[axis],))
        program.ranges[writer] = -1, count - 1
        row = rows(program, (*at[:axis], writer, *at[axis + 1 :]))
        is_kept = program.scalar("lt", writer, program.index(0))
        return program.scalar("where", is_kept, base(program, at), row)

    return entry


@functools.lru_cache(4096, typed=True)
def _record_pointwise(function: Any, arguments: str, *given: Any) -> tuple[list[Value], int]:
    """In terms of a row program's operations. Among `given`, a dtype stands for a tensor.

    `arguments` is their text, which keeps -0.0 apart from 0.0 in the cache.
    """
    *args, keywords = given
    recorder = Recorder()

    def load(slot: int, dtype: torch.dtype) -> Tensor:
        if dtype == torch.bool:
            return recorder.load(slot, "edge", (1,), is_mask=True)
        value = recorder.program.add("load", (), detail=(slot, "edge"))
        return recorder.bind(torch.ones(1, dtype=dtype, device="cpu"), Row(value, (1,)))

    with internals.plain_eager_mode(), recorder:
        stand_ins = [load(i, a) if isinstance(a, torch.dtype) else a for i, a in enumerate(args)]
        result = recorder.row(function(*stand_ins, **dict(keywords))).value
    return recorder.program.values, result


def _inline(program: Scalars, values: list[Value], result: int, loads: dict[int, int]) -> int:
    @functools.cache
    def own(position: int) -> int:
        value = values[position]
        if value.op == "load":
            return loads[value.detail[0]]
        if value.op == "constant":
            return program.constant(value.detail)
        operands = [*map(own, value.operands)]
        is_mask = value.op == "ne" and program.is_boolean(operands[0])  # recorded as `mask != 0`
        if is_mask or not value.is_pointwise:
            return operands[0]
        if value.op == "sigmoid":  # the kernels' own is for float32
            one, decayed = program.constant(1), program.scalar("neg", *operands)
            return program.scalar(
                "div", one, program.scalar("add", one, program.scalar("exp", decayed))
            )
        return program.pointwise(value.op, *operands)

    return own(result)


def _terms(
    program: Scalars, operand: Callable[[int], int], matrix: Callable[[int], int], depth: int
) -> tuple[Term, ...]:
    """A sum over two axes, such as directions and nodes, may get a term for each direction.

    One thread then computes all directions of a node, and what they have in common only once.
    """

    def cut(count: int, is_outer: bool) -> tuple[Term, ...]:
        column = program.variable("column", width := depth // count)
        steps = (width, 1) if is_outer else (1, count)
        summed = [program.index(part * steps[0], [(column, steps[1])]) for part in range(count)]
        return tuple(Term(operand(each), matrix(each), width) for each in summed)

    def cost(way: tuple[int, bool]) -> float:
        cone = program.cone(term.operand for term in cut(*way))
        return (
            sum(program[at].op not in INDICES for at in cone) / way[0] * (1.2 if way[0] > 1 else 1)
        )

    [whole] = cut(1, True)
    if (whole.matrix, depth) not in program.cuts:  # all fields go the same way, to share one matmul
        column, cone = program.variable("column", depth), program.cone([whole.operand])
        divided = (program[at] for at in cone if program[at].op == "quotient")
        inner = {v.detail for v in divided if v.operands == (column,) and not depth % v.detail}
        ways = [way for size in sorted(inner) for way in ((depth // size, True), (size, False))]
        ways = [(1, True), *(way for way in ways if way[0] <= MAX_DIRECTIONS)]
        program.cuts[whole.matrix, depth] = min(ways, key=cost)
    return cut(*program.cuts[whole.matrix, depth])


class Translator(internals.DispatchMode):
    """Gives a formula to each tensor that is made under it, or raises `UnsupportedError`."""

    def __init__(self) -> None:
        super().__init__()
        self._formulas: dict[int, tuple[Tensor, Formula]] = {}  # holds them, so no id is reused
        self._aliased: set[int] = set()
        self.gathers = False
        self.gathers_rows = False  # whether a gather took whole rows of the last axis
        self.summed: set[int] = set()  # the lengths that products and reductions run over

    def bind(self, tensor: Tensor, formula: Formula) -> Tensor:
        self._formulas[id(tensor)] = tensor, formula
        return tensor

    def formula(self, tensor: Tensor) -> Formula:
        if id(tensor) not in self._formulas:
            raise UnsupportedError("it reads a tensor that is not among its arguments")
        return self._formulas[id(tensor)][1]

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), function.overloadpacket.__name__
        if "device" in kwargs:
            kwargs["device"] = torch.device("meta")
        if internals.writes_a_tensor(function) or "out" in kwargs:
            return self._in_place(name, args, kwargs)
        is_composite = function.has_kernel_for_dispatch_key("CompositeImplicitAutograd")
        if not is_composite and name in _VIEWS:
            return self._views(function, args, kwargs)
        if not is_composite and (translate := self._translation(function, name)):
            result = function(*args, **kwargs)
            if not isinstance(result, Tensor) or not result.numel():
                raise UnsupportedError(f"{name} gives no single tensor with entries")
            return self.bind(result, translate(function, result, *args, **kwargs))
        if decompose := internals.decomposition(function):
            with self:
                if (result := decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        raise UnsupportedError(f"there is no kernel code for {name}")

    def _in_place(self, name: str, args: Any, kwargs: Any) -> Tensor:
        """The target gets a new formula, which a view of it would miss."""
        function = getattr(torch.ops.aten, name[:-1], None) if name.endswith("_") else None
        if function is None or id(args[0]) in self._aliased:
            raise UnsupportedError(f"{name} writes to a view")
        with self:
            result = function(*args, **kwargs)
        if (result.shape, result.dtype) != (args[0].shape, args[0].dtype):
            raise UnsupportedError(f"{name} changes its result to fit")
        return self.bind(args[0], self.formula(result))

    def _translation(self, function: Any, name: str) -> Callable[..., Formula] | None:
        if name in _COPIES:
            return self._copy
        if name.removeprefix("new_").removesuffix("_like") in _FILLED:
            return self._filled
        if name in _GATHERS:
            return self._index
        if name in ("mm", "bmm"):
            return self._product
        if name in _REDUCTIONS:
            return self._reduction
        if name in ("cat", "flip", "gather", "index_select", "linalg_cross", "stack"):
            return getattr(self, f"_{name}")
        return self._pointwise if torch.Tag.pointwise in function.tags else None

    def _views(self, function: Any, args: Any, kwargs: Any) -> Any:
        """The same view of a contiguous tensor tells, by its strides, which entries it takes."""
        source, *rest = args
        formula, shape = self.formula(source), source.shape

        def bind(view: Tensor, model: Tensor) -> None:
            self._aliased |= {id(source), id(view)}
            if view.dtype != source.dtype:
                raise UnsupportedError("it views numbers as another dtype")
            start, strides = int(model.storage_offset()), model.stride()

            def entry(program: Scalars, at: Indices) -> int:
                place = program.index(start, zip(at, strides, strict=True))
                return formula(program, program.unravel(place, shape))

            self.bind(view, entry)

        views = function(*args, **kwargs)
        models = function(source.new_empty(shape), *rest, **kwargs)
        pairs = [(views, models)] if isinstance(views, Tensor) else zip(views, models, strict=True)
        for pair in pairs:
            bind(*pair)
        return views

    def _copy(self, _: Any, result: Tensor, source: Tensor, *__: Any, **___: Any) -> Formula:
        if source.dtype == torch.bool and result.is_floating_point():
            mask = self.formula(source)
            return lambda p, at: p.scalar("where", mask(p, at), p.constant(1), p.constant(0))
        if result.dtype != source.dtype:
            raise UnsupportedError("it converts to another dtype")
        return self.formula(source)

    def _filled(self, function: Any, result: Tensor, *args: Any, **_: Any) -> Formula:
        if not result.is_floating_point():
            raise UnsupportedError("it makes whole numbers")
        number = _FILLED[
            function.overloadpacket.__name__.removeprefix("new_").removesuffix("_like")
        ]
        return _constant(float(args[-1] if number is None else number))

    def _pointwise(self, function: Any, result: Tensor, *args: Any, **kwargs: Any) -> Formula:
        tensors = {at: arg for at, arg in enumerate(args) if isinstance(arg, Tensor)}
        dtypes = {each.dtype for each in (result, *tensors.values())} - {torch.bool}
        if len(dtypes) > 1 or not dtypes <= {torch.float32, torch.float64}:
            raise UnsupportedError("it computes in whole numbers, or in several dtypes")
        is_plain = (isinstance(a, int | float | str | None) for a in kwargs.values())
        if not all(is_plain) or any(isinstance(arg, complex | list) for arg in args):
            raise UnsupportedError("it takes an argument that is no real number")
        given = *(getattr(arg, "dtype", arg) for arg in args), tuple(kwargs.items())
        values, last = _record_pointwise(function, repr(given), *given)
        formulas = {at: _broadcast(self.formula(arg), arg.shape) for at, arg in tensors.items()}

        def entry(program: Scalars, at: Indices) -> int:
            loads = {}
            for slot, formula in formulas.items():
                loads[slot] = formula(program, at)
            return _inline(program, values, last, loads)

        return entry

    def _pieces(self, result: Tensor, pieces: Sequence[Tensor]) -> list[Formula]:
        if not result.is_floating_point() or any(each.dtype != result.dtype for each in pieces):
            raise UnsupportedError("it joins whole numbers, or several dtypes")
        if len(pieces) > 4 * MAX_UNROLLED:
            raise UnsupportedError("it joins too many pieces")
        return [*map(self.formula, pieces)]

    def _cat(self, _: Any, result: Tensor, pieces: Sequence[Tensor], dim: int = 0) -> Formula:
        pieces, axis = [piece for piece in pieces if piece.numel()], dim % result.ndim
        lengths = [piece.shape[axis] for piece in pieces]
        return concatenated([*zip(self._pieces(result, pieces), lengths, strict=True)], axis)

    def _stack(self, _: Any, result: Tensor, pieces: Sequence[Tensor], dim: int = 0) -> Formula:
        axis = dim % result.ndim

        def widened(piece: Formula) -> tuple[Formula, int]:
            return lambda program, at: piece(program, at[:axis] + at[axis + 1 :]), 1

        return concatenated([*map(widened, self._pieces(result, pieces))], axis)

    def _flip(self, _: Any, result: Tensor, source: Tensor, dims: Sequence[int]) -> Formula:
        """Along a short axis, as for the nodes of a face that its neighbour sees reversed."""
        formula, axes = self.formula(source), {dim % max(source.ndim, 1) for dim in dims}
        if not source.ndim or max((source.shape[a] for a in axes), default=0) > 4 * MAX_UNROLLED:
            raise UnsupportedError("it reverses a long axis")

        def entry(program: Scalars, at: Indices) -> int:
            own = (
                program.reverse(i, source.shape[a]) if a in axes else i for a, i in enumerate(at)
            )
            return formula(program, tuple(own))

        return entry

    def _linalg_cross(
        self, _: Any, result: Tensor, left: Tensor, right: Tensor, dim: int = -1
    ) -> Formula:
        with self:
            a, b = left.unbind(dim), right.unbind(dim)
            parts = [a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))]
            return self.formula(torch.stack(parts, dim))

    def _reduction(
        self, function: Any, result: Tensor, source: Tensor, dim: Any = None, *_: Any, **__: Any
    ) -> Formula:
        name = function.overloadpacket.__name__
        axes = sorted(a % max(source.ndim, 1) for a in dim) if dim else range(source.ndim)
        sizes, formula = [source.shape[axis] for axis in axes if source.ndim], self.formula(source)
        self.summed.update(sizes)
        is_short = sizes and 0 < math.prod(sizes) <= MAX_UNROLLED
        if not is_short or result.dtype != source.dtype or not source.is_floating_point():
            raise UnsupportedError("it sums many terms, or whole numbers")
        kept = [
            axis for axis in range(source.ndim) if result.ndim == source.ndim or axis not in axes
        ]

        def entry(program: Scalars, at: Indices) -> int:
            terms = []
            for place in itertools.product(*map(range, sizes)):
                own = dict(zip(kept, at, strict=True))
                own.update(zip(axes, map(program.index, place), strict=True))
                terms.append(formula(program, tuple(own[axis] for axis in sorted(own))))
            total = _total(program, terms, _REDUCTIONS[name])
            if name == "mean":
                return program.scalar("div", total, program.constant(len(terms)))
            return total

        return entry

    def _gathered(self, table: Tensor, first: int, by: Sequence[Tensor], wraps: bool) -> Formula:
        """`by` indexes the neighbouring axes from `first` on."""
        if not table.is_floating_point() or not table.numel():
            raise UnsupportedError("it gathers whole numbers, or from nothing")
        self.gathers = True
        self.gathers_rows |= first + len(by) < table.ndim
        formula, last = self.formula(table), first + max(index.ndim for index in by)
        indices = [_broadcast(self.formula(index), index.shape) for index in by]

        def entry(program: Scalars, at: Indices) -> int:
            picked = [
                program.checked(index(program, at[first:last]), size, wraps)
                for index, size in zip(indices, table.shape[first:], strict=False)
            ]
            return formula(program, (*at[:first], *picked, *at[last:]))

        return entry

    def _index(self, _: Any, __: Tensor, table: Tensor, key: Sequence[Tensor | None]) -> Formula:
        axes = [axis for axis, index in enumerate(key) if index is not None]
        if axes[-1] - axes[0] >= len(axes):
            raise UnsupportedError("its indices are for axes that are no neighbours")
        return self._gathered(table, axes[0], [index for index in key if index is not None], True)

    def _index_select(self, _: Any, __: Tensor, table: Tensor, dim: int, index: Tensor) -> Formula:
        if index.ndim != 1 or not table.ndim:
            raise UnsupportedError("its index is no vector")
        return self._gathered(table, dim % table.ndim, [index], False)

    def _gather(
        self, _: Any, __: Tensor, table: Tensor, dim: int, index: Tensor, **___: Any
    ) -> Formula:
        if not (table.is_floating_point() and table.numel() and table.ndim and index.ndim):
            raise UnsupportedError("it gathers whole numbers, or from nothing")
        formula, indices, axis = self.formula(table), self.formula(index), dim % table.ndim
        self.gathers = True
        self.gathers_rows |= axis + 1 < table.ndim

        def entry(program: Scalars, at: Indices) -> int:
            picked = program.checked(indices(program, at), table.shape[axis], False)
            return formula(program, (*at[:axis], picked, *at[axis + 1 :]))

        return entry

    def _product(self, _: Any, result: Tensor, left: Tensor, right: Tensor) -> Formula:
        """Either side may be the matrix that all elements share."""
        formulas, depth = (self.formula(left), self.formula(right)), left.shape[-1]
        self.summed.add(depth)
        if not result.is_floating_point() or not depth:
            raise UnsupportedError("it multiplies whole numbers, or nothing")
        if depth > MAX_UNROLLED and result.numel() == max(result.shape):
            raise UnsupportedError("it sums many terms into one number for each row")

        def side(program: Scalars, which: int, batch: Indices, own: int, summed: int) -> int:
            return formulas[which](program, (*batch, *((summed, own) if which else (own, summed))))

        def entry(program: Scalars, at: Indices) -> int:
            batch, pair, variables = at[:-2], at[-2:], program.variables
            for shared in (1, 0):
                # A metric. Asking for it as a matrix would take fields by a variable, and fail.
                is_own = any("element" in variables[i] for i in batch)
                if is_own and depth <= MAX_DIRECTIONS and (left, right)[shared].stride(0):
                    continue
                row, target, width = pair[1 - shared], pair[shared], result.shape[shared - 2]
                is_row = all(variables[each] <= {"element"} for each in (*batch, row))
                # One fixed column, such as a cell's mean among its modes, is written out if short.
                is_picked = depth > MAX_UNROLLED and any(variables[i] for i in (*batch, row))
                if (
                    is_row
                    and (variables[target] or is_picked)
                    and "element" not in variables[target]
                ):
                    any_target = program.variable("target", width)
                    matrix = functools.partial(side, program, shared, batch, any_target)
                    if "element" not in variables[matrix(program.variable("column", depth))]:
                        operand = functools.partial(side, program, 1 - shared, batch, row)
                        terms = _terms(program, operand, matrix, depth)
                        return program.scalar("product", target, detail=(width, terms))
            if depth > MAX_UNROLLED:
                raise UnsupportedError("a product is not of each element's row by a shared matrix")
            products = []
            for summed in map(program.index, range(depth)):
                factors = [side(program, which, batch, pair[which], summed) for which in (0, 1)]
                products.append(program.scalar("mul", *factors))
            return _total(program, products)

        return entry
