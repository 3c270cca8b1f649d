"""Which calls a kernel for elements can compute, each as a formula for one entry of its result."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from meshfuse import internals
from meshfuse.graph.calls import as_call, call_named
from meshfuse.graph.editor import sole_user
from meshfuse.graph.effects import Effects
from meshfuse.graph.recognise.spellings import functional, is_float
from meshfuse.graph.values import elements, example, is_tensor, is_view, tensor, tensors_in
from meshfuse.passes.simplify.elements.einsum import matrices_first
from meshfuse.rows.elements.lazy import Formula, Indices, Translator, concatenated, scattered
from meshfuse.rows.program import Shape, UnsupportedError

MAX_MATRIX_SIDE = 256  # a longer axis counts elements
MAX_TRANSLATIONS = 4096  # that are remembered
_PRODUCTS = ("matmul", "mm", "bmm", "einsum", "tensordot")


class Joined(NamedTuple):
    """An operand that is made for the kernel: these tensors, one after another."""

    pieces: tuple[Node, ...]
    axis: int


class Writers(NamedTuple):
    """Likewise: the inverse of the indices of a chain of scatters."""

    indices: Joined
    size: int
    wraps: bool  # whether a negative index counts from the end


class Step(NamedTuple):
    """A call that the kernel can compute."""

    formulas: tuple[Formula, ...]  # one for each tensor of its result
    inline: tuple[Node, ...]  # the operands that the kernel may compute too
    moved: tuple[Node, ...] = ()  # those of them whose entries it takes from other elements
    stored: tuple[Node, ...] = ()  # the operands that have to be in memory
    between: tuple[Node, ...] = ()  # earlier calls that it stands for
    gathers_rows: bool = False
    sources: tuple[Node, ...] = ()  # what formulas that are shared with like calls read, by number
    summed: frozenset[int] = frozenset()  # the lengths that its products and reductions run over


def shape_of(node: Node) -> Shape:
    return internals.size_hints(tensor(node).shape)


def is_product(node: Node, effects: Effects) -> bool:
    """Whether it multiplies the values of many elements by a small matrix."""
    if not functional(node, effects, *_PRODUCTS) or not is_float(node):
        return False
    shapes = [shape_of(each) for each in (node, *node.all_input_nodes) if is_tensor(each)]
    is_long = [max(shape, default=0) > MAX_MATRIX_SIDE for shape in shapes]
    is_wide_enough = tensor(node).dtype in (torch.float32, torch.float64)
    has_matrix = any(
        len(shape) > 1 for shape, long in zip(shapes, is_long, strict=True) if not long
    )
    return is_wide_enough and is_long[0] and len(shapes[0]) > 1 and has_matrix


def is_plain_view(node: Node) -> bool:
    call = as_call(node)
    return call is not None and not call.in_place and is_view(node)


def _entry_of(source: Node | Joined | Writers, item: int = 0) -> Formula:
    return lambda program, at: program.entry(source, item, at)


class _Link(NamedTuple):
    node: Node
    base: Node
    axis: int
    slots: Node
    rows: Node
    wraps: bool


def _as_link(node: Node, effects: Effects) -> _Link | None:
    if (call := functional(node, effects, "index_copy", "index_put")) is None:
        return None
    if wraps := call.name == "index_put":
        *before, index = call.argument(1, "indices")
        if any(before) or call.argument(3, "accumulate"):
            return None
        axis, rows = len(before), call.argument(2, "values")
    else:
        names = "dim", "index", "source"
        axis, index, rows = (call.argument(*pair) for pair in enumerate(names, 1))
    if not (isinstance(axis, int) and all(map(is_float, (node, rows))) and is_tensor(index)):
        return None
    if tensor(index).ndim != 1 or tensor(index).dtype != torch.int64 or not tensor(node).ndim:
        return None
    shape, axis = shape_of(node), axis % tensor(node).ndim
    is_regular = shape_of(rows) == (*shape[:axis], *shape_of(index), *shape[axis + 1 :])
    is_regular &= len({tensor(each).device for each in (node, index, rows)}) == 1
    return _Link(node, call.first, axis, index, rows, wraps) if is_regular else None


def _scatter(last: _Link, effects: Effects) -> Step | None:
    """A chain of scatters has one inverse, so its length does not matter to the kernel.

    A thread computes every piece that is inline, whichever it needs. So only a piece that fills
    half of the slots is inline, such as the flux of the interior faces.
    """
    links, axis = [last], last.axis
    while sole_user(base := links[0].base) and (link := _as_link(base, effects)):
        if (link.axis, link.wraps) != (axis, last.wraps) or effects.write_between(base, base):
            break
        links.insert(0, link)
    base, between = links[0].base, tuple(link.node for link in links[:-1])
    links = [link for link in links if shape_of(link.slots)[0]]
    if not links:
        return None
    lengths, size = [shape_of(link.slots)[0] for link in links], shape_of(last.node)[axis]
    main = lengths.index(max(lengths)) if 2 * max(lengths) >= size else len(links)
    rows = [link.rows for link in links]
    pieces = [
        (_entry_of(rows[main] if at == 1 else Joined(tuple(rows[part]), axis)), sum(lengths[part]))
        for at, part in enumerate([slice(main), slice(main, main + 1), slice(main + 1, None)])
        if rows[part]
    ]
    writers = Writers(Joined(tuple(link.slots for link in links), 0), size, last.wraps)
    joined = concatenated(pieces, axis)

    def written(program: Any, at: Indices) -> int:
        row = program.clamp(at[axis], 0, sum(lengths)) if len(pieces) == 1 else at[axis]
        return joined(program, (*at[:axis], row, *at[axis + 1 :]))

    formula = scattered(_entry_of(base), written, _entry_of(writers), sum(lengths), axis)
    inline = tuple(rows[main : main + 1])
    stored = (*rows[:main], *rows[main + 1 :], *writers.indices.pieces)
    return Step((formula,), (base, *inline), inline, stored, between)


class _Tensor(NamedTuple):
    """Stands for an operand of a call, or for an item of one."""

    number: int
    item: int
    shape: Shape
    strides: Shape
    dtype: torch.dtype


class _Translation(NamedTuple):
    formulas: tuple[Formula, ...]
    results: list[tuple[Shape, torch.dtype]]
    gathers: bool
    gathers_rows: bool
    summed: frozenset[int]


_translations: dict[tuple[object, str], _Translation | None] = {}


def _stand_in(source: Node, number: int) -> Any:
    def described(item: int, model: Tensor) -> _Tensor:
        shape, strides = map(internals.size_hints, (model.shape, model.stride()))
        return _Tensor(number, item, shape, strides, model.dtype)

    value = example(source)
    if isinstance(value, tuple | list) and all(map(internals.is_plain_fake, value)):
        return [described(*pair) for pair in enumerate(value)]
    if is_tensor(source):
        return described(0, value)
    if isinstance(value, int | torch.SymInt) and (hint := internals.size_hint(value)) is not None:
        return hint
    raise UnsupportedError("it reads something that is no tensor and no fixed number")


def _run(node: Node, stand_ins: dict[Node, Any]) -> _Translation | None:
    """Runs the call on `meta` tensors with the sizes of the traced call."""
    translator = Translator()

    def meta(given: Any) -> Any:
        if not isinstance(given, _Tensor):
            return [*map(meta, given)] if isinstance(given, list) else given
        empty = torch.empty_strided(given.shape, given.strides, dtype=given.dtype, device="meta")
        return translator.bind(
            empty, lambda p, at: p.entry(p.sources[given.number], given.item, at)
        )

    function: Callable[..., Any] = node.target  # type: ignore[assignment]
    function = getattr(Tensor, function) if isinstance(function, str) else function
    if function is torch.einsum:
        function = functools.partial(matrices_first, MAX_MATRIX_SIDE)
    try:
        with internals.plain_eager_mode():
            tensors = {source: meta(given) for source, given in stand_ins.items()}
            args: Any = map_arg(node.args, tensors.__getitem__)
            kwargs: Any = map_arg(node.kwargs, tensors.__getitem__)
            with translator:
                results = list(tensors_in(function(*args, **kwargs)))
        formulas = tuple(map(translator.formula, results))
    except UnsupportedError:
        return None
    kinds = [(tuple(result.shape), result.dtype) for result in results]
    summed = frozenset(translator.summed)
    return _Translation(formulas, kinds, translator.gathers, translator.gathers_rows, summed)


def _translate(node: Node) -> Step | None:
    """A call takes a millisecond to run, and a solver has thousands that are alike."""
    models, sources = list(tensors_in(example(node))), node.all_input_nodes
    given = [part for source in sources for part in tensors_in(example(source))]
    if not (is_tensor(node) or is_plain_view(node)):
        return None
    if not models or len({part.device for part in (*models, *given)}) > 1:
        return None
    if any(
        not elements(part.shape) or not internals.is_plain_fake(part) for part in models + given
    ):
        return None
    try:
        stand_ins = {source: _stand_in(source, number) for number, source in enumerate(sources)}
    except UnsupportedError:
        return None
    arguments = map_arg((node.args, node.kwargs), stand_ins.__getitem__)
    if (key := (node.target, repr((arguments, torch.get_default_dtype())))) not in _translations:
        if len(_translations) >= MAX_TRANSLATIONS:
            _translations.clear()
        _translations[key] = _run(node, stand_ins)
    expected = [(internals.size_hints(model.shape), model.dtype) for model in models]
    if not (known := _translations[key]) or known.results != expected:  # as under autocast
        return None
    inline = tuple(source for source in sources if any(True for _ in tensors_in(example(source))))
    moved = tuple(filter(is_float, inline)) if known.gathers else ()
    return Step(
        known.formulas, inline, moved, (), (), known.gathers_rows, tuple(sources), known.summed
    )


def read_step(node: Node, effects: Effects) -> Step | None:
    """None if the kernel has to read the call's result from memory."""
    if not effects.is_removable(node) or effects.write_between(node, node):
        return None
    if link := _as_link(node, effects):
        return _scatter(link, effects)
    # A detached tensor is read as it is, so that no operand needs a gradient where no result does.
    return _translate(node) if as_call(node) and not call_named(node, "detach") else None
