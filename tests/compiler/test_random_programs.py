"""Seeded random programs match eager. MESHFUSE_PROGRAMS=5000 runs that many of each, afresh."""

import os
from contextlib import suppress
from functools import partial
from types import FunctionType

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, assume, event, given, note, settings
from hypothesis import strategies as st
from support import (
    DEVICE,
    Traced,
    allowing_tf32,
    compile_for_real,
    evaluate,
    grammars,
    shared_gradients,
    without_inductor,
)
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from meshfuse import internals


@pytest.fixture
def tf32_for_layers(kind):
    if kind == "LAYERS" and DEVICE == "cuda":
        pytest.skip("only the interpreter computes TF32 as exactly as this test compares")
    with allowing_tf32(kind == "LAYERS"):
        yield


@pytest.mark.usefixtures("tf32_for_layers")
@pytest.mark.parametrize("kind", ["NETWORK", "LAYERS", "MESSAGES", "SOLVER", "TRANSFORMER"])
@settings(
    max_examples=int(os.environ.get("MESHFUSE_PROGRAMS", "30")),
    derandomize="MESHFUSE_PROGRAMS" not in os.environ,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.data(), st.booleans(), st.sampled_from([False] * 5 + [True]))
def test_a_random_program_matches_eager(kind, data, training, dynamic):
    grammar = getattr(grammars, kind)
    note(source := data.draw(grammars.programs(grammar)))
    torch.manual_seed(0)
    torch.compiler.reset()
    scope = {"torch": torch, "F": F, "checkpoint": checkpoint, "__name__": __name__}
    scope |= grammars.SIZES
    exec(source, scope)
    arguments, program = grammar.arguments(training), scope["program"]
    if training and data.draw(st.sampled_from([False, False, True]), "in a checkpoint"):
        # In the same scope, where Dynamo looks for the globals of what it inlines.
        program = eval("lambda *given: checkpoint(program, *given, use_reentrant=False)", scope)

    def run(backend=None):
        wrap = backend and (lambda fn: torch.compile(fn, backend=backend, dynamic=dynamic))
        results = evaluate(program, arguments, wrap)
        for output in results[0]:  # shows in whatever shares its memory
            if output.is_floating_point() and 0 not in output.stride():
                output.data.add_(1)
        return results

    def agree(ours, eager):
        torch.testing.assert_close(ours, eager, rtol=1e-3, atol=1e-3)
        assert [t.requires_grad for t in ours[0]] == [t.requires_grad for t in eager[0]]
        assert shared_gradients(ours[2]) <= shared_gradients(eager[2])

    try:
        eager = run()
    except RuntimeError:  # such as a write to a tensor that backward needs
        assume(False)
    try:
        agree(run(backend := Traced()), eager)
    except (AssertionError, RuntimeError):
        # The fault is ours unless PyTorch, with none of our rules, has it too.
        torch.compiler.reset()
        try:
            agree(run(Traced(rules=False)), eager)
        except (AssertionError, RuntimeError):
            assume(False)
        raise
    for rule in backend.applied:
        event(rule)  # for --hypothesis-show-statistics


def are_close(first, second, tolerance):
    pairs = zip(tree_leaves(first), tree_leaves(second), strict=True)
    return all(torch.allclose(a.double(), b.double(), tolerance, tolerance) for a, b in pairs)


def total_of(program, *given):
    return sum(each.sin().sum() for each in tree_leaves(program(*given)) if each.requires_grad)


def with_gradients(program):
    """Its results, and the gradients of a function of them, which can be differentiated again."""

    def both(*given):
        total = total_of(program, *given)
        sources = [each for each in given if isinstance(each, torch.Tensor) and each.requires_grad]
        found = torch.autograd.grad(total, sources, create_graph=True, allow_unused=True)
        return total, *(each.tanh() for each in found if each is not None)

    return both


@settings(
    max_examples=int(os.environ.get("MESHFUSE_PROGRAMS", "30")) // 5,
    derandomize="MESHFUSE_PROGRAMS" not in os.environ,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
)
@given(st.data(), st.sampled_from(["NETWORK", "MESSAGES", "SOLVER", "TRANSFORMER"]), st.booleans())
def test_a_random_programs_second_derivatives_match_eager(data, kind, is_inside):
    grammar = getattr(grammars, kind)
    note(source := data.draw(grammars.programs(grammar)))
    torch.manual_seed(0)
    torch.compiler.reset()
    scope = {"torch": torch, "F": F, "checkpoint": checkpoint, "__name__": __name__}
    exec(source, scope := scope | grammars.SIZES | {"tree_leaves": tree_leaves})
    arguments, program = grammar.arguments(True), scope["program"]
    try:
        eager = evaluate(with_gradients(program), arguments)
        exact = evaluate(with_gradients(program), arguments, wide=True)
    except (RuntimeError, TypeError):  # no result has a gradient, or an operator no second one
        assume(False)
    # Only programs whose second derivatives rounding leaves alone, as at a tie it does not.
    assume(are_close(eager, exact, 1e-3))
    with without_inductor(), internals.tracing_autograd():
        if is_inside:
            # In the same scope, where Dynamo looks for the globals of what it inlines.
            scope["total_of"] = FunctionType(total_of.__code__, scope)
            wrap = FunctionType(with_gradients.__code__, scope)
            ours = evaluate(wrap(program), arguments, compile_for_real)
        else:
            ours = evaluate(with_gradients(compile_for_real(program)), arguments)
    if not are_close(ours, eager, 1e-2):
        # The fault is ours unless PyTorch, with none of our rules, has it in first derivatives.
        torch.compiler.reset()
        stock = torch.compile(program, backend=Traced(rules=False))
        first = (evaluate(partial(total_of, each), arguments) for each in (stock, program))
        assume(are_close(*first, 1e-3))
    torch.testing.assert_close(ours, eager, rtol=1e-2, atol=1e-2)


STEPPERS_IN_A_GRAPH = 12  # building a graph takes Inductor far longer than a few more lines do


@settings(
    max_examples=max(int(os.environ.get("MESHFUSE_PROGRAMS", "30")) // STEPPERS_IN_A_GRAPH, 2),
    derandomize="MESHFUSE_PROGRAMS" not in os.environ,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
)
@given(st.randoms(use_true_random=True))
def test_random_steppers_match_eager_through_inductor(chance):
    """The faults that these look for are in Inductor's own passes, so the code is really built."""
    torch.manual_seed(0)
    torch.compiler.reset()
    steppers = []
    while len(steppers) < STEPPERS_IN_A_GRAPH:
        source = grammars.draw_program(grammars.STEPPER, chance.choice, most_lines=6)
        scope = {"torch": torch} | grammars.SIZES
        exec(source, scope)
        arguments = grammars.STEPPER.arguments(False)
        with suppress(RuntimeError):  # such as a copy between views that overlap
            scope["program"](*map(torch.clone, arguments))
            steppers.append((source, scope["program"], arguments))
    sources, programs, arguments = zip(*steppers, strict=True)

    def step_all(states):
        return [program(*own) for program, own in zip(programs, states, strict=True)]

    def run(step):
        states = [[*map(torch.clone, own)] for own in arguments]
        results = step(states)
        for result in tree_leaves(results):  # shows in whatever shares its memory
            if 0 not in result.stride():
                result.add_(1)
        return zip(results, states, strict=True)

    compiled = torch.compile(step_all, backend="meshfuse", fullgraph=True)
    for source, ours, eager in zip(sources, run(compiled), run(step_all), strict=True):
        torch.testing.assert_close(ours, eager, rtol=1e-3, atol=1e-3, msg=source.__add__)
