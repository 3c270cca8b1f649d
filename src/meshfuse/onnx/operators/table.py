"""The table of operators. A function's signature says how a node calls it.

Positional parameters take the node's inputs, in the form that their annotations name. Attributes
go by name, so one that later became an input, such as `axes`, needs no second function. A `Literal`
lists the values that are supported. Three more names are filled in where a function has them:
`opset`, `place`, and `outputs`, the number of results, which it then returns as a sequence.
"""

import inspect
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, Any, Literal, TypeVar

from torch import Tensor

from meshfuse.onnx.host import Host

Function = TypeVar("Function", bound=Callable[..., Any])


class Role(Enum):
    TENSOR = auto()
    HOST = auto()
    OPERAND = auto()  # a `Host` if it is computed as one or is a constant of one element
    NUMBER = auto()
    NUMBERS = auto()
    TYPE_CODE = auto()


Operand = Annotated[Tensor | Host, Role.OPERAND]
Number = Annotated[Any, Role.NUMBER]
Numbers = Annotated[Sequence[Any], Role.NUMBERS]
TypeCode = Annotated[int, Role.TYPE_CODE]


@dataclass(frozen=True)
class Parameter:
    role: Role
    choices: tuple[Any, ...]
    is_optional: bool


@dataclass(frozen=True)
class Form:
    """One function for an operator."""

    identifier: str  # its name in a program
    function: Callable[..., Any]
    parameters: dict[str, Parameter]
    inputs: list[Parameter]
    is_variadic: bool  # whether the last input stands for any number

    def input(self, position: int) -> Parameter:
        return self.inputs[min(position, len(self.inputs) - 1)]


@dataclass
class Operator:
    on_tensors: Form | None = None
    on_host: Form | None = None
    grows: bool = False  # whether small inputs can give a result of any size
    most_outputs: int | None = None  # if its schema has more than are supported

    @property
    def forms(self) -> list[Form]:
        return [form for form in (self.on_tensors, self.on_host) if form]

    @property
    def main(self) -> Form:
        return self.forms[0]

    @property
    def family(self) -> str:
        return self.main.function.__module__.rpartition(".")[2].replace("_", " ")


OPERATORS: dict[str, Operator] = {}


def _role(annotation: Any) -> Role:
    if isinstance(annotation, Role):
        return annotation
    roles = [*getattr(annotation, "__metadata__", ()), *map(_role, typing.get_args(annotation))]
    default = Role.HOST if annotation is Host else Role.TENSOR
    return next((role for role in roles if role is not Role.TENSOR), default)


def _form(identifier: str, function: Callable[..., Any]) -> Form:
    parameters, inputs = {}, []
    for name, given in inspect.signature(function).parameters.items():
        is_choice = typing.get_origin(given.annotation) is Literal
        choices = typing.get_args(given.annotation) if is_choice else ()
        is_optional = given.default is not given.empty or given.annotation == Tensor | None
        parameters[name] = Parameter(_role(given.annotation), choices, is_optional)
        inputs += [parameters[name]] * (given.kind is not given.KEYWORD_ONLY)
    is_variadic = inspect.getfullargspec(function).varargs is not None
    return Form(identifier.replace(".", "_"), function, parameters, inputs, is_variadic)


def on_tensors(*names: str, most_outputs: int | None = None) -> Callable[[Function], Function]:
    def enter(function: Function) -> Function:
        for name in names:
            operator = OPERATORS.setdefault(name, Operator())
            operator.on_tensors, operator.most_outputs = _form(name, function), most_outputs
        return function

    return enter


def on_host(name: str, *, grows: bool = False) -> Callable[[Function], Function]:
    """The form for shape arithmetic. It takes the same attributes as the one on tensors."""

    def enter(function: Function) -> Function:
        operator = OPERATORS.setdefault(name, Operator())
        operator.on_host, operator.grows = _form(f"{name}_on_host", function), grows
        return function

    return enter
