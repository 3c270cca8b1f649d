"""The `batch` rule on code that keeps each field in an array of its own."""

import torch
from support import FORCE, check, rand

import meshfuse

FIELDS = 4


def fluxes(normal, matrix, *fields):
    """Results that look alike, share work, and are read again inside."""
    speed = sum(field * field for field in fields).sqrt()
    results = [((field * normal).sin() * speed + field.cos()) @ matrix for field in fields]
    return [*results, speed, (results[0] * speed).tanh()[:, None]]


def on_boundaries(function):
    def program(matrix, *arrays):
        groups = [arrays[at : at + FIELDS + 1] for at in range(0, len(arrays), FIELDS + 1)]
        return [function(normal, matrix, *fields) for normal, *fields in groups]

    return program


def arrays(lengths):
    shapes = [(length, width) for length in lengths for width in (1, *[3] * FIELDS)]
    return [rand(*shape, dtype=torch.float64) for shape in [(3, 3), *shapes]]


def reasons(backend):
    return [decision.reason for decision in backend.record.applied if decision.rule == "batch"]


def test_each_call_is_made_once():
    backend = check(on_boundaries(fluxes), arrays([5, 1, 7]), options={})
    assert reasons(backend) == ["computed 3 subgraphs of 36 calls and 6 results as one"]
    calls = [node.target for node in backend.rewritten[0].graph.nodes]
    assert (calls.count("sqrt"), calls.count("sin")) == (1, FIELDS)


def test_fields_that_come_from_unbind_belong_together():
    def program(*states):
        fields = [state.unbind(1) for state in states]
        return [[((field * 2).sin() + 1).tanh().exp() / 3 for field in each] for each in fields]

    backend = check(program, [rand(6, FIELDS, dtype=torch.float64) for _ in range(3)], options={})
    assert reasons(backend) == ["computed 3 subgraphs of 28 calls and 4 results as one"]


def test_a_subgraph_that_needs_its_twin_is_left_apart():
    def program(matrix, *tensors):
        first = fluxes(tensors[0], matrix, *tensors[1:5])
        return first, fluxes(tensors[5], matrix, *[each.flip(0) for each in first[:FIELDS]])

    report = meshfuse.explain(program, arrays([5, 5]), options=FORCE)
    assert "results as one" not in str(report)
