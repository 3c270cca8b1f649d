"""`python -m meshfuse.onnx.manual` prints the docs' table of operators."""

from collections import defaultdict

from meshfuse.onnx.operators import OPERATORS
from meshfuse.onnx.support import STRUCTURAL


def operator_table() -> str:
    """Those that also work on shapes are in bold."""
    families = defaultdict(list, structure=list(STRUCTURAL))
    for name, operator in sorted(OPERATORS.items()):
        families[operator.family].append(f"**{name}**" if operator.on_host else name)
    rows = [f"| {name.capitalize()} | {', '.join(families[name])} |" for name in sorted(families)]
    return "\n".join(["| Family | Operators |", "|---|---|", *rows])


if __name__ == "__main__":
    print(operator_table())
