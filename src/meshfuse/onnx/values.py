"""The values of a graph while it is lowered, and the expressions that read them."""

import ast
import keyword
import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from meshfuse.onnx.dtypes import FLOATS
from meshfuse.onnx.host import Host
from meshfuse.onnx.operators.table import Role
from meshfuse.onnx.program import call, literal, member, variable
from meshfuse.onnx.usage import MAX_CONSTANT_ITEMS

_HOST_DTYPES = (torch.bool, torch.int32, torch.int64, *FLOATS)
_MAX_NAME = 200


@dataclass(frozen=True)
class Variable:
    """Computed in each call: a tensor, or a `Host`."""

    identifier: str
    on_host: bool


@dataclass(frozen=True, eq=False)
class Stored:
    """Held by the module: a parameter, a statistic of its state, or a constant."""

    name: str
    tensor: Tensor
    is_state: bool = False

    @property
    def on_host(self) -> bool:
        is_small = self.tensor.numel() <= MAX_CONSTANT_ITEMS
        return not self.is_state and is_small and self.tensor.dtype in _HOST_DTYPES


Value = Variable | Stored


def host_of(tensor: Tensor) -> Host:
    return Host(tuple(tensor.reshape(-1).tolist()), tuple(tensor.shape), tensor.dtype)


def known(value: Stored, role: Role) -> Any:
    """A constant as an operator takes it in this role; None where that is as a tensor."""
    if value.is_state or role is Role.TENSOR:
        return None
    if role is Role.NUMBERS:
        return host_of(value.tensor).items
    is_one = value.tensor.numel() == 1
    if role is Role.NUMBER:
        return value.tensor.item() if is_one else None
    return host_of(value.tensor) if role is Role.HOST or (is_one and value.on_host) else None


@dataclass
class Store:
    """The tensors that the program reads, under identifiers that are made from their names."""

    module: nn.Module = field(default_factory=nn.Module)
    _identifiers: dict[Stored, str] = field(default_factory=dict)

    def _new_identifier(self, name: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", str(name)[:_MAX_NAME]).strip("_")
        stem = stem if stem[:1].isalpha() and not keyword.iskeyword(stem) else f"value_{stem}"
        is_taken = hasattr(self.module, stem)
        identifier = f"{stem}_{len(self._identifiers)}" if is_taken else stem
        while hasattr(self.module, identifier):
            identifier += "_"
        return identifier

    def _tensor(self, value: Stored) -> ast.expr:
        if value not in self._identifiers:
            self._identifiers[value] = identifier = self._new_identifier(value.name)
            if isinstance(value.tensor, nn.Parameter):
                self.module.register_parameter(identifier, value.tensor)
            else:
                self.module.register_buffer(identifier, value.tensor, persistent=value.is_state)
        return member(variable("weights"), self._identifiers[value])

    def read(self, value: Value, role: Role) -> ast.expr:
        """`value` as an operator takes it in this role."""
        if isinstance(value, Variable):
            expression = variable(value.identifier)
            if value.on_host and role is Role.TENSOR:
                return call("as_tensor", expression, variable("place"))
        elif (constant := known(value, role)) is not None:
            return literal(constant)
        else:
            expression = self._tensor(value)
        if role in (Role.NUMBER, Role.NUMBERS):
            return call("as_number" if role is Role.NUMBER else "as_numbers", expression)
        return expression
