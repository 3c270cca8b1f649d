"""A captured graph and its vector-Jacobian product, as one differentiable function.

That function runs the graph again, as it was before the rules, and calls `autograd.grad` on it.
It is compiled by this backend, where the rule `gradients` writes it out and the other rules fuse
it. Its own backward can be diverted in turn, which gives derivatives of any order.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from meshfuse import internals
from meshfuse.compiler.log import logger
from meshfuse.compiler.second_order.masks import chance, dropouts, with_masks
from meshfuse.graph.calls import as_call, call_named, target_name
from meshfuse.graph.decisions import source_line
from meshfuse.graph.effects import Effects, draws_at_random, subgraphs, why_beyond_analysis
from meshfuse.graph.values import example, has_backward, tensors_in
from meshfuse.internals import Slot
from meshfuse.ops.axes import memory_order

KEEP_OUT = "Keep that call out of the graph with torch.compiler.disable."
_KNOWN_PACKAGES = ("torch", "meshfuse", "_operator", "builtins", "math")
_numbers = itertools.count()


def refusal(reason: str, remedy: str) -> RuntimeError:
    return RuntimeError(f"meshfuse cannot differentiate a compiled graph twice: {reason}. {remedy}")


class Product(NamedTuple):
    """Which vector-Jacobian product is asked for."""

    slots: tuple[Slot, ...]  # what each cotangent belongs to
    wanted: tuple[int, ...]  # the inputs whose gradients are read


def _copy(module: GraphModule) -> GraphModule:
    """With copies of its checkpointed regions too, which the rules would edit."""
    twin = internals.copy_captured(module)
    for name, child in list(twin.named_children()):
        if isinstance(child, GraphModule):
            setattr(twin, name, _copy(child))
    return twin


def _is_tally(placeholder: Node) -> bool:
    """Whether the graph only updates this input, as batch norm in training does its statistics."""

    def only_updates(user: Node) -> bool:
        if user.target in (F.batch_norm, F.instance_norm):
            flags = (*user.args[5:6], *map(user.kwargs.get, ("training", "use_input_stats")))
            return True in flags and placeholder in user.args[1:3]
        call = call_named(user, "add")
        return bool(call and call.in_place and call.first is placeholder and not user.users)

    needs_gradient = any(part.requires_grad for part in tensors_in(example(placeholder)))
    return not needs_gradient and all(map(only_updates, placeholder.users))


def _obstacle(module: GraphModule, masked: Sequence[Node] = ()) -> str | None:
    """Why a second run of the graph would not have the same derivatives, if it would not."""
    if found := why_beyond_analysis(module, gradients_are_safe=True):
        return f"it {found[1]}, at {source_line(found[0])}"
    for node in module.graph.nodes:
        if internals.is_checkpoint(node.target):
            if reason := next(filter(None, map(_obstacle, subgraphs(node))), None):
                return reason
        elif internals.is_custom_function(node.target):
            return f"it calls an autograd.Function, at {source_line(node)}"
        elif internals.is_higher_order(node.target):
            return f"it calls {target_name(node)}, at {source_line(node)}"
        elif node not in masked and draws_at_random(node):
            return f"{target_name(node)} draws random numbers, at {source_line(node)}"
    return None


class _NoDraws(internals.DispatchMode):
    """For a function under `allow_in_graph`, whose operators show only when it runs."""

    def __torch_dispatch__(
        self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.Tag.nondeterministic_seeded in operator.tags:
            raise refusal(f"a function in it draws random numbers, by {operator}", KEEP_OUT)
        return operator(*args, **(kwargs or {}))


class _Run(Interpreter):
    """Runs a graph with given dropout masks and floats, and without its checkpoints."""

    def __init__(self, module: GraphModule, masks: dict[Node, Tensor]) -> None:
        super().__init__(module)
        self._masks = masks

    def run_node(self, node: Node) -> Any:
        if node in self._masks and (call := as_call(node)):
            dropped = self.map_nodes_to_values(chance(call), node)
            scale = 0.0 if dropped == 1 else 1 / (1 - dropped)  # type: ignore[operator]
            return self.env[call.first] * self._masks[node] * scale
        return super().run_node(node)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if internals.is_checkpoint(target):
            return _Run(args[0], {}).run(*args[1:])
        package = (getattr(target, "__module__", None) or "").partition(".")[0]
        with nullcontext() if package in _KNOWN_PACKAGES else _NoDraws():
            return super().call_function(target, args, kwargs)

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target == "item" and not isinstance(args[0], Tensor):
            return args[0]
        return super().call_method(target, args, kwargs)


def _differentiated(slot: Slot, inputs: Any, results: Any) -> Tensor:
    """The replay's tensor that a cotangent belongs to."""
    value: Tensor = (inputs if slot.kind == "written input" else results)[slot.position]
    if slot.kind != "base of result":
        return value
    # Several results are views of it. The rules keep their strides, but may give the base other
    # axes. So its cotangent comes flat, in the order of memory.
    base = internals.view_base(value)
    base = value if base is None else base
    return base.permute(memory_order(base)).reshape(-1)


@contextmanager
def _autocast_off() -> Iterator[None]:
    with ExitStack() as modes:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            modes.enter_context(torch.autocast(device, enabled=False))
        yield


class Replay:
    """Made while the graph is compiled, in the modes that Dynamo's guards hold every call to."""

    def __init__(self, module: GraphModule, backend: Callable[..., Any]) -> None:
        self._module, self._backend = _copy(module), backend
        graph, effects = self._module.graph, Effects(self._module)
        # A file of `aot_compile` has no wrapper to take the masks off its results.
        calls = [] if internals.is_precompiling() else dropouts(self._module)
        self.dropouts = [call.node for call in calls]
        self.obstacle = _obstacle(self._module, self.dropouts)
        inputs = dict(enumerate(graph.find_nodes(op="placeholder")))
        self.floats = [at for at, node in inputs.items() if internals.holds_a_float(node)]
        tensors = {at: node for at, node in inputs.items() if isinstance(example(node), Tensor)}
        self.tensors = [at for at in tensors if at not in self.floats]
        sizes = (size for node in tensors.values() for size in example(node).shape)
        self.has_fixed_sizes = all(isinstance(size, int) for size in sizes)
        self.overwritten = [at for at in self.tensors if effects.is_overwritten(inputs[at])]
        self.tallies = [at for at in self.overwritten if _is_tally(inputs[at])]
        self._has_data_sizes = any(
            internals.new_sizes(node)
            and not all(map(internals.holds_a_float, node.all_input_nodes))
            for node in graph.nodes
        )
        self._grad_enabled = torch.is_grad_enabled()
        self._autocast = {
            device: torch.get_autocast_dtype(device)
            for device in ("cpu", "cuda")
            if torch.is_autocast_enabled(device)
        }
        self._compiled: dict[Product, Callable[..., Any]] = {}

    def with_masks(self, rewritten: GraphModule) -> tuple[GraphModule, list[bool]]:
        """The graph after the rules, now also returning the masks that a replay needs."""
        if self.dropouts and len(dropouts(rewritten)) != len(self.dropouts):
            self.obstacle = "one of its dropouts is now part of an attention or a gradient"
        return with_masks(rewritten) if self.dropouts and not self.obstacle else (rewritten, [])

    def _run(self, inputs: list[Any]) -> list[Any]:
        """`inputs` ends with the masks. Those that the graph writes to are replaced by copies."""
        masks = dict(zip(self.dropouts, inputs[len(inputs) - len(self.dropouts) :], strict=True))
        for at in self.overwritten:
            inputs[at] = inputs[at].clone()
        with ExitStack() as modes:
            modes.enter_context(torch.set_grad_enabled(self._grad_enabled))
            for device, dtype in self._autocast.items():
                modes.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            given = inputs[: len(inputs) - len(masks)]
            return internals.tree_leaves(_Run(self._module, masks).run(*given))

    def _compute(self, product: Product, arguments: Sequence[Any]) -> tuple[Tensor | None, ...]:
        count = len(arguments) - len(product.slots)
        inputs, cotangents = list(arguments[:count]), arguments[count:]
        with torch.enable_grad():
            # Views, at which backward stops even if one input was computed from another.
            for at in product.wanted:
                inputs[at] = inputs[at].view_as(inputs[at])
            sources = [inputs[at] for at in product.wanted]
            results = self._run(inputs)
            pairs = [
                (value, cotangent)
                for slot, cotangent in zip(product.slots, cotangents, strict=True)
                if internals.history(value := _differentiated(slot, inputs, results))
            ]
            if not pairs:
                return (None,) * len(sources)
            values, vectors = zip(*pairs, strict=True)
            return torch.autograd.grad(
                values, sources, vectors, create_graph=True, allow_unused=True
            )

    def _compile(self, product: Product) -> Callable[..., Any]:
        compute = torch.compiler.disable(self._compute)

        def vector_jacobian_product(*arguments: Any) -> Any:
            return compute(product, arguments)

        if self._has_data_sizes:
            logger.warning("a gradient with create_graph runs eagerly: a size depends on data")
            return vector_jacobian_product
        torch.compiler.allow_in_graph(vector_jacobian_product)

        def gradient(*arguments: Any) -> Any:
            return vector_jacobian_product(*arguments)

        # Dynamo counts recompilations and varying sizes for each code object and name.
        gradient.__code__ = gradient.__code__.replace(co_name=f"gradient_{next(_numbers)}")
        return torch.compile(gradient, backend=self._backend)

    def _with_numbers(self, inputs: Sequence[Any]) -> list[Any]:
        return [each.item() if at in self.floats else each for at, each in enumerate(inputs)]

    def results(self, inputs: Sequence[Any]) -> list[Any]:
        """Those of a call, computed again eagerly. `inputs` ends with the masks."""
        with _autocast_off():
            return self._run(self._with_numbers(inputs))

    def gradients(
        self, product: Product, inputs: Sequence[Any], cotangents: Sequence[Tensor]
    ) -> tuple[Tensor | None, ...]:
        """Those of the wanted inputs. `inputs` ends with the masks."""
        arguments = [*self._with_numbers(inputs), *cotangents]
        with _autocast_off():
            if internals.is_transforming() or any(map(internals.is_batched, cotangents)):
                return self._compute(product, arguments)  # a vectorised Jacobian
            if product not in self._compiled:
                self._compiled[product] = self._compile(product)
            found: tuple[Tensor | None, ...] = self._compiled[product](*arguments)
            return found


def replay_of(module: GraphModule, backend: Callable[..., Any]) -> Replay | None:
    """None for a graph that has no backward."""
    return Replay(module, backend) if has_backward(module.graph) else None
