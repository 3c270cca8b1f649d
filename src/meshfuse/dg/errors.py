"""What can go wrong, and how a place is named."""

from collections.abc import Iterable


class InputError(ValueError):
    """A mesh, a setting or a restart file that cannot be used."""


class SolutionError(ArithmeticError):
    """The solution is no longer finite, or no longer physical."""


def place(point: Iterable[float]) -> str:
    return f"({', '.join(f'{float(coordinate):.6g}' for coordinate in point)})"
