"""A program of single numbers: what one column of one element needs, with all fields written out.

It has the pointwise operations of a row program, and these:

| Operation                | Its operands | Its `detail`                                          |
|--------------------------|--------------|-------------------------------------------------------|
| `element`                |              | How many there are                                    |
| `column`, `target`       |              | How many there are. A matrix is [column, target]      |
| `index`                  | Indices      | A constant, and a factor for each operand, to add up  |
| `quotient`, `remainder`  | An index     | The divisor                                           |
| `clamp`                  | An index     | The length of the range that it is forced into        |
| `checked`                | A load       | That length, and whether negative numbers wrap        |
| `load`                   | An offset    | A tensor's slot                                       |
| `product`                | A target     | The number of targets, and the `Term`s that it sums   |

Views, stacks and gathers all become arithmetic on indices. The range of each index is known, so
most of that arithmetic cancels: a reshape and its inverse leave nothing behind.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from meshfuse.rows.program import Program, Value

VARIABLES = ("element", "column", "target")
INDICES = (*VARIABLES, "index", "quotient", "remainder", "clamp", "checked")


class Term(NamedTuple):
    """The sum, over `depth` columns, of an element's `operand` times `matrix`."""

    operand: int
    matrix: int
    depth: int


class Scalars(Program):
    def __init__(self) -> None:
        super().__init__()
        self.variables: list[frozenset[str]] = []  # that each value depends on
        self.ranges: dict[int, tuple[int, int]] = {}  # the least and the greatest of each index
        # For a matrix and its depth: into how many terms its products are cut, and on which axis.
        self.cuts: dict[tuple[int, int], tuple[int, bool]] = {}
        self._sums: dict[int, Value] = {}  # what each product that is a sum of two stands for

    def scalar(self, op: str, *operands: int, detail: Any = None) -> int:
        position = self.add(op, (), *operands, detail=detail)
        if position == len(self.variables):
            own = [op] if op in VARIABLES else ["element"] * (op == "product")
            self.variables.append(frozenset(own).union(*(self.variables[at] for at in operands)))
        return position

    def constant(self, number: float) -> int:
        return self.scalar("constant", detail=number if type(number) is bool else float(number))

    def _bounded(self, op: str, *operands: int, detail: Any, low: int = 0, high: int) -> int:
        if low == high and op != "checked" and (operands or op != "index"):
            return self.index(low)
        position = self.scalar(op, *operands, detail=detail)
        self.ranges[position] = low, high
        return position

    def variable(self, name: str, count: int) -> int:
        return self._bounded(name, detail=count, high=count - 1)

    def _parts(self, position: int) -> tuple[int, dict[int, int]]:
        """The constant of an index, and the factor of each of its summands."""
        if (value := self[position]).op != "index":
            return 0, {position: 1}
        return value.detail[0], dict(zip(value.operands, value.detail[1], strict=True))

    def index(self, constant: int, summands: Iterable[tuple[int, int]] = ()) -> int:
        """`constant`, plus each index times its factor."""
        factors: Counter[int] = Counter()
        for position, factor in summands:
            own, parts = self._parts(position)
            constant += own * factor
            factors.update({part: each * factor for part, each in parts.items()})
        kept = {part: factor for part, factor in sorted(factors.items()) if factor}
        if (rejoined := self._rejoined(kept)) is not None:
            return self.index(constant, rejoined)
        if not constant and list(kept.values()) == [1]:
            return next(iter(kept))
        ends = [sorted(end * factor for end in self.ranges[part]) for part, factor in kept.items()]
        low, high = (constant + sum(pair[side] for pair in ends) for side in (0, 1))
        detail = constant, tuple(kept.values())
        return self._bounded("index", *kept, detail=detail, low=low, high=high)

    def _rejoined(self, factors: dict[int, int]) -> list[tuple[int, int]] | None:
        """`x // n * n + x % n` is `x`."""
        for rest, factor in factors.items():
            if (value := self[rest]).op == "remainder":
                for whole in factors:
                    is_pair = self[whole] == value._replace(op="quotient")
                    if is_pair and factors[whole] == factor * value.detail:
                        others = [item for item in factors.items() if item[0] not in (rest, whole)]
                        return [(value.operands[0], factor), *others]
        return None

    def divide(self, position: int, divisor: int) -> tuple[int, int]:
        """The quotient and the remainder of an index whose summands are not negative."""
        constant, parts = self._parts(position)
        whole = [(at, factor // divisor) for at, factor in parts.items() if not factor % divisor]
        rest = self.index(constant % divisor, [p for p in parts.items() if p[1] % divisor])
        if (high := self.ranges[rest][1]) >= divisor:
            whole.append((self._bounded("quotient", rest, detail=divisor, high=high // divisor), 1))
            rest = self._bounded("remainder", rest, detail=divisor, high=divisor - 1)
        return self.index(constant // divisor, whole), rest

    def unravel(self, position: int, shape: Sequence[int]) -> tuple[int, ...]:
        """From a place in a contiguous tensor to an index for each axis."""
        indices = []
        for size in reversed(shape[1:]):
            position, rest = self.divide(position, size)
            indices.append(rest)
        return (position, *reversed(indices)) if shape else ()

    def clamp(self, position: int, start: int, length: int) -> int:
        """The place in a piece that begins at `start`. Outside the piece it is the nearest end."""
        shifted = self.index(-start, [(position, 1)])
        low, high = self.ranges[shifted]
        if low >= 0 and high < length and self._parts(shifted)[0] >= 0:
            return shifted
        return self._bounded("clamp", shifted, detail=length, high=length - 1)

    def reverse(self, position: int, length: int) -> int:
        """Counted from the end. The clamp only hides the negative factor from `divide`."""
        low, high = self.ranges[mirrored := self.index(length - 1, [(position, -1)])]
        return self._bounded("clamp", mirrored, detail=length, low=low, high=high)

    def checked(self, loaded: int, length: int, wraps: bool) -> int:
        return self._bounded("checked", loaded, detail=(length, wraps), high=length - 1)

    def pointwise(self, op: str, *operands: int) -> int:
        """A sum of products becomes one product, whose matrices are stacked."""
        values = [self[at] for at in operands]
        if op == "neg" and values[0].op == "product":
            width, terms = values[0].detail
            terms = tuple(term._replace(matrix=self.scalar("neg", term.matrix)) for term in terms)
            return self.scalar("product", *values[0].operands, detail=(width, terms))
        if op in ("add", "sub") and values[0].op == "product" and self.is_constant(operands[1], 0):
            return operands[0]
        if op in ("add", "sub") and values[1].op == "product":
            first, second = values
            fits = first.op == "product" and first.operands == second.operands
            is_zero = self.is_constant(operands[0], 0)  # Python's `sum` starts from it
            if is_zero or (fits and first.detail[0] == second.detail[0]):
                last = self.pointwise("neg", operands[1]) if op == "sub" else operands[1]
                width, terms = self[last].detail
                terms = terms if is_zero else first.detail[1] + terms
                total = self.scalar("product", *second.operands, detail=(width, terms))
                if not is_zero and total > max(operands):
                    self._sums[total] = Value(op, (), operands)
                return total
        return self.scalar(op, *operands)

    def undo_needless_sums(self, results: Iterable[int]) -> None:
        """Two products that are both needed anyway are added, as for the jump across a face."""
        needed: set[int] = set()
        pending = list(results)
        while pending:
            needed.update(found := set(self.cone(pending)) - needed)
            products = (self[at] for at in found if self[at].op == "product")
            pending = [term.operand for product in products for term in product.detail[1]]
        for total, value in self._sums.items():
            if needed.issuperset(value.operands):
                self.values[total] = value
