"""unread_outputs: a kernel does not write an output that nothing reads."""

from typing import Any

from torch.fx import Node

from meshfuse.graph.traced import evaluate
from meshfuse.ops.activations import activation_backward
from meshfuse.ops.matmul import matmul_backward, matmul_forward
from meshfuse.ops.norm import norm_backward, norm_forward

# For each operator, the outputs that an argument switches off: output -> (argument, off).
OPTIONAL_OUTPUTS: dict[Any, dict[int, tuple[int, Any]]] = {
    norm_forward: {output: (output + 1, None) for output in range(5)},
    norm_backward: {output: (output + 1, None) for output in range(6)},
    matmul_forward: {1: (7, False)},
    matmul_backward: {1: (4, False), 2: (5, False)},
    activation_backward: {1: (3, False)},
}


def drop_unread_outputs(call: Node) -> None:
    read = {user.args[1] for user in call.users if user.users}
    for user in [user for user in call.users if not user.users]:
        call.graph.erase_node(user)
    for position, (argument, off) in OPTIONAL_OUTPUTS[call.target].items():
        if position not in read:
            call.update_arg(argument, off)
    evaluate(call)
