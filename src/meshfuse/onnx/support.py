"""Whether the table has all that a model needs, and whether each node fits its schema."""

from collections.abc import Iterator
from typing import Any

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, defs, helper

from meshfuse.onnx.dtypes import DTYPES, code_name
from meshfuse.onnx.errors import ModelError
from meshfuse.onnx.operators import OPERATORS
from meshfuse.onnx.operators.table import Role
from meshfuse.onnx.reading import graphs_in, tensors_in
from meshfuse.onnx.schemas import FIRST_OPSET, LAST_OPSET, Schema, schema_of
from meshfuse.onnx.structure import describe

STRUCTURAL = ("Constant", "If")  # which `lowering` writes itself

_STANDARD = "ai.onnx"
_UNREAD = ("sparse_value", "value_string", "value_strings")  # of Constant


def operator_name(node: NodeProto) -> str:
    return node.op_type if node.domain in ("", _STANDARD) else f"{node.domain}.{node.op_type}"


def standard_opset(model: ModelProto) -> int:
    return _opsets(model).get(_STANDARD, 0)


def _opsets(model: ModelProto) -> dict[str, int]:
    return {entry.domain or _STANDARD: entry.version for entry in model.opset_import}


def attribute_value(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return tuple(value) if isinstance(value, list) else value


def _check_schema(node: NodeProto, schema: Schema, opset: int) -> None:
    for what, names, (least, most) in (
        ("inputs", node.input, schema.inputs),
        ("outputs", node.output, schema.outputs),
    ):
        if not least <= len(names) <= most:
            raise ModelError(f"{describe(node)} cannot have {len(names)} {what} in opset {opset}")
    for attribute in node.attribute:
        if schema.attributes.get(attribute.name) != attribute.type or attribute.ref_attr_name:
            raise ModelError(
                f"{describe(node)} has an attribute {attribute.name!r} that opset {opset} "
                "does not define, or not with this type"
            )
    if missing := set(schema.required) - {attribute.name for attribute in node.attribute}:
        raise ModelError(f"{describe(node)} lacks the attribute {min(missing)!r}")


def _missing_features(node: NodeProto) -> Iterator[str]:
    """The inputs, outputs and attributes of `node` that its function does not take."""
    if (name := operator_name(node)) in STRUCTURAL:
        yield from (a.name for a in node.attribute if a.name in _UNREAD)
        return
    form, most_outputs = OPERATORS[name].main, OPERATORS[name].most_outputs
    if not form.is_variadic and any(node.input[len(form.inputs) :]):
        yield f"more than {len(form.inputs)} inputs"
    if most_outputs is not None and any(node.output[most_outputs:]):
        yield f"more than {most_outputs} outputs"
    for attribute in node.attribute:
        if (parameter := form.parameters.get(attribute.name)) is None:
            yield attribute.name
        elif parameter.role is Role.TYPE_CODE and attribute.i not in DTYPES:
            yield f"{attribute.name}={code_name(attribute.i)}"
        elif parameter.choices and attribute_value(attribute) not in parameter.choices:
            yield f"{attribute.name}={attribute_value(attribute)!r}"


def _missing_types(graph: GraphProto) -> Iterator[str]:
    codes = [proto.data_type for proto in tensors_in(graph)]
    for value in (*graph.input, *graph.output):
        if (kind := value.type.WhichOneof("value")) not in ("tensor_type", None):
            yield f"the {kind.removesuffix('_type').replace('_', ' ')} {value.name!r}"
        elif value.type.tensor_type.elem_type:
            codes.append(value.type.tensor_type.elem_type)
    yield from (f"the element type {code_name(code)}" for code in codes if code not in DTYPES)
    if any(part.sparse_initializer for part in graphs_in(graph)):
        yield "sparse initialisers"


def check_support(model: ModelProto) -> None:
    """One error for all that is missing."""
    opsets, missing = _opsets(model), set(_missing_types(model.graph))
    for node in (node for graph in graphs_in(model.graph) for node in graph.node):
        name, domain = operator_name(node), node.domain or _STANDARD
        opset = opsets.get(domain, 0)
        is_listed = "." not in str(node.op_type) and (name in OPERATORS or name in STRUCTURAL)
        if is_listed and (schema := schema_of(name, opset)):
            _check_schema(node, schema, opset)
            missing |= {f"{name} with {what} (opset {opset})" for what in _missing_features(node)}
        else:
            missing.add(f"{repr(name)[1:-1]} (opset {opset or 'not declared'})")
    if missing:
        last = min(LAST_OPSET, defs.onnx_opset_version())
        advice = f". The importer reads opsets {FIRST_OPSET} to {last}"
        is_read = FIRST_OPSET <= standard_opset(model) <= last
        raise ModelError(
            f"it needs what is not supported: {', '.join(sorted(missing))}{advice * (not is_read)}"
        )
