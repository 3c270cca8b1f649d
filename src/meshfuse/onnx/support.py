"""Whether the table has all that a model needs, and whether each node fits its schema."""

from collections.abc import Iterator
from typing import Any

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, defs, helper

from meshfuse.onnx.dtypes import DTYPES, code_name
from meshfuse.onnx.errors import ModelError
from meshfuse.onnx.operators import OPERATORS
from meshfuse.onnx.operators.table import Role
from meshfuse.onnx.reading import graphs_in, tensors_in
from meshfuse.onnx.structure import describe

FIRST_OPSET = 9
LAST_OPSET = 29  # the last whose definitions the operators were checked against
STRUCTURAL = ("Constant", "If")  # which `lowering` writes itself

_STANDARD = "ai.onnx"
_UNREAD = ("sparse_value", "value_string", "value_strings")  # of Constant
_FUSED_MATMUL = {"alpha": AttributeProto.FLOAT} | dict.fromkeys(
    ("transA", "transB", "transBatchA", "transBatchB"), AttributeProto.INT
)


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


def _is_known(name: str, opset: int) -> bool:
    """Before the first opset, an operator is known if it had its later definition already."""
    if name not in OPERATORS and name not in STRUCTURAL:
        return False
    if "." in name:
        return True
    if not 0 < opset <= defs.onnx_opset_version() or not defs.has(name, opset):
        return False
    since = defs.get_schema(name, opset).since_version
    return since <= LAST_OPSET and (
        since == defs.get_schema(name, max(opset, FIRST_OPSET)).since_version
    )


def _check_schema(node: NodeProto, opset: int) -> None:
    kinds: dict[str, Any] = _FUSED_MATMUL
    required, inputs, outputs = set(), (2, 2), (1, 1)
    if node.domain in ("", _STANDARD):
        schema = defs.get_schema(node.op_type, opset)
        kinds = {name: attribute.type for name, attribute in schema.attributes.items()}
        required = {name for name, attribute in schema.attributes.items() if attribute.required}
        inputs = schema.min_input, schema.max_input
        outputs = schema.min_output, schema.max_output
    for what, names, (least, most) in (
        ("inputs", node.input, inputs),
        ("outputs", node.output, outputs),
    ):
        if not least <= len(names) <= most:
            raise ModelError(f"{describe(node)} cannot have {len(names)} {what} in opset {opset}")
    for attribute in node.attribute:
        if int(kinds.get(attribute.name, -1)) != attribute.type or attribute.ref_attr_name:
            raise ModelError(
                f"{describe(node)} has an attribute {attribute.name!r} that opset {opset} "
                "does not define, or not with this type"
            )
    if missing := required - {attribute.name for attribute in node.attribute}:
        raise ModelError(f"{describe(node)} lacks the attribute {min(missing)!r}")


def _missing_attributes(node: NodeProto) -> Iterator[str]:
    if (name := operator_name(node)) in STRUCTURAL:
        yield from (a.name for a in node.attribute if a.name in _UNREAD)
        return
    parameters = OPERATORS[name].main.parameters
    for attribute in node.attribute:
        if (parameter := parameters.get(attribute.name)) is None:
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
        if "." not in str(node.op_type) and _is_known(name, opset):
            _check_schema(node, opset)
            missing |= {f"{name} with {what} (opset {opset})" for what in _missing_attributes(node)}
        else:
            missing.add(f"{repr(name)[1:-1]} (opset {opset or 'not declared'})")
    if missing:
        last = min(LAST_OPSET, defs.onnx_opset_version())
        advice = f". The importer reads opsets {FIRST_OPSET} to {last}"
        is_read = FIRST_OPSET <= standard_opset(model) <= last
        raise ModelError(
            f"it needs what is not supported: {', '.join(sorted(missing))}{advice * (not is_read)}"
        )
