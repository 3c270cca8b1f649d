"""A graph as one Python function, in which line N is the file's Nth node.

The function is built as a syntax tree and never parsed from text. What comes from the file enters
it only as literals, which Dynamo takes for constants even under `dynamic=True`.
"""

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any

import torch

from meshfuse.onnx.dtypes import dtype_name
from meshfuse.onnx.host import Host, as_number, as_numbers, as_tensor, row_major
from meshfuse.onnx.inputs import Declared, bind
from meshfuse.onnx.operators import OPERATORS

FILENAME = "<onnx>"


@dataclass(frozen=True)
class Program:
    body: list[ast.stmt]  # of forward(self, /, *args, **kwargs)
    inputs: tuple[Declared, ...]
    outputs: tuple[str, ...]
    nodes: tuple[str, ...]  # a description for each line

    def function(self) -> Callable[..., Any]:
        """A new code object each time: Dynamo limits the graphs that it keeps for one."""
        parameters = ast.arguments([ast.arg("self")], [], ast.arg("args"), [], [], None, [])
        parameters.kwarg = ast.arg("kwargs")
        definition = ast.FunctionDef("forward", parameters, self.body, [])
        tree = ast.fix_missing_locations(ast.Module([definition], []))
        names: dict[str, Any] = {"torch": torch}
        names |= {f.__name__: f for f in (Host, as_number, as_numbers, as_tensor, bind, row_major)}
        for operator in OPERATORS.values():
            names |= {form.identifier: form.function for form in operator.forms}
        exec(compile(tree, FILENAME, "exec"), names)
        return names["forward"]

    def failed_node(self, trace: TracebackType | None) -> str | None:
        """The node at which an error with this traceback was raised, if any."""
        while trace and trace.tb_frame.f_code.co_filename != FILENAME:
            trace = trace.tb_next
        is_node = trace is not None and 0 < trace.tb_lineno <= len(self.nodes)
        return self.nodes[trace.tb_lineno - 1] if trace and is_node else None


def variable(identifier: str) -> ast.expr:
    return ast.Name(identifier, ast.Load())


def member(owner: ast.expr, *identifiers: str) -> ast.expr:
    for identifier in identifiers:
        owner = ast.Attribute(owner, identifier, ast.Load())
    return owner


def call(function: str | ast.expr, *arguments: ast.expr, **keywords: ast.expr) -> ast.expr:
    named = [ast.keyword(name, value) for name, value in keywords.items()]
    return ast.Call(
        variable(function) if isinstance(function, str) else function, [*arguments], named
    )


def literal(value: Any) -> ast.expr:
    if isinstance(value, Host):
        dtype = member(variable("torch"), dtype_name(value.dtype))
        return call("Host", ast.Constant(value.items), ast.Constant(value.shape), dtype)  # type: ignore[arg-type]
    return ast.Constant(value)


def assignment(targets: str | Sequence[str], value: ast.expr) -> ast.stmt:
    if isinstance(targets, str):
        return ast.Assign([ast.Name(targets, ast.Store())], value)
    names: list[ast.expr] = [ast.Name(target, ast.Store()) for target in targets]
    return ast.Assign([ast.Tuple(names, ast.Store())], value)


def at_line(statement: ast.stmt, line: int) -> ast.stmt:
    """What is inside it inherits the line."""
    statement.lineno = statement.end_lineno = line
    statement.col_offset = statement.end_col_offset = 0
    return statement


def freeing(body: list[ast.stmt], variables: set[str]) -> list[ast.stmt]:
    """`body`, with each of `variables` deleted after its last use."""
    remaining, backwards = set(variables), []
    for statement in reversed(body):
        used = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
        if (last := used & remaining) and not isinstance(statement, ast.Return):
            deletion = ast.Delete([ast.Name(name, ast.Del()) for name in sorted(last)])
            backwards.append(at_line(deletion, statement.lineno))
        remaining -= used
        backwards.append(statement)
    return backwards[::-1]
