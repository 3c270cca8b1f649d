"""The rule `elements`. An axis of 257 is the shortest that counts elements, and fills no block."""

import random

import pytest
import torch
from support import DEVICE, FORCE, Traced, check, compile_for_real, error, rand, run_python
from torch.utils._pytree import tree_leaves

from meshfuse import explain, internals, versions
from meshfuse.bench import boundaries
from meshfuse.kernels.runtime.limits import runs_hopper_kernels
from meshfuse.ops.elements import element_blocks
from meshfuse.passes import profit
from meshfuse.rows.elements.schedule import read_block, schedule

COUNT, NODES = 257, 6

pytestmark = pytest.mark.skipif(
    not runs_hopper_kernels(torch.device(DEVICE)), reason="the kernel needs a Hopper GPU"
)


def doubles(*shape, dtype=torch.float64):
    return rand(*shape, dtype=dtype, grad=False)


def plans(backend):
    return [schedule(read_block(call.args[1])) for call in backend.calls("element_blocks")]


def run(fn, *args, options=FORCE):
    """Like `check`, for arguments in any containers."""
    backend = Traced(options)
    ours = torch.compile(fn, backend=backend, fullgraph=True, dynamic=False)(*args)
    for mine, theirs in zip(tree_leaves(ours), tree_leaves(fn(*args)), strict=True):
        assert error(mine, theirs) < 1e-13
    return backend


def flux(u, v):
    speed = u / (2 + v * v)
    return u * speed + v, v * speed


def first(q, d):
    return torch.stack(flux(*q)) @ d


def state(dtype=torch.float64):
    return doubles(2, COUNT, NODES, dtype=dtype), doubles(NODES, NODES, dtype=dtype)


def test_a_right_hand_side_is_one_product_and_one_flux_for_all_neighbours():
    backend = run(boundaries.right_hand_side, *boundaries.arguments(COUNT, 4, DEVICE))
    boundary, plan = plans(backend)
    assert len(boundary.phases) == 1
    [product] = plan.products
    assert (product.fields, product.depth, product.width) == (5, 3 * 20 + 40, 20)
    assert [phase.width for phase in plan.phases] == [40, 20]
    assert not backend.calls("opaque_split")


def test_the_graph_does_not_grow_with_the_neighbours():
    few, many = (
        explain(boundaries.right_hand_side, boundaries.arguments(48_000, count, "meta"))
        for count in (4, 7)
    )
    assert few.applied["elements"] == many.applied["elements"] == 2
    assert few.nodes_after == many.nodes_after


MOTIONS = {
    "curved": lambda x: x + 0.02 * x[:, ::-1] ** 2,
    "wall": lambda x: x + 0.02 * (1 - 12 * x[:, 1:]).clip(0) * x[:, :1] ** 2,
}


# Curved faces have their own quadrature, and so their own kernel, which the rest waits for. The
# flux of a straight boundary has no products. The wall's few elements are left to PyTorch.
@pytest.mark.parametrize(
    ("shape", "products"), [("straight", [0, 2]), ("curved", [2, 2, 4]), ("wall", [0, 2])]
)
def test_the_solver(shape, products):
    dg = pytest.importorskip("meshfuse.dg")
    from meshfuse.dg.cases import vortex
    from meshfuse.dg.mesh import mapped

    gas, exact = vortex(mesh := dg.box(12, 2))
    mesh = mapped(mesh, 2, MOTIONS[shape]) if shape in MOTIONS else mesh
    space = dg.Discretisation(mesh, 2, gas, device=DEVICE)
    time = space.points.new_zeros(())
    values = exact(space.points, time)
    backend = run(space.rate, values + 0.01 * torch.rand_like(values), time)
    assert [len(plan.products) for plan in plans(backend)] == products


def last(q, d):
    return torch.einsum("enf,nm->emf", torch.stack(flux(*q.unbind(-1)), -1), d)


def from_the_left(q, d):
    return d @ torch.stack(flux(q[..., 0], q[..., 1]), -1)


def separate(q, d):
    u, v = flux(*q)
    return u @ d, 2 * torch.mm(v, d.T) + q[0]


def flattened(q, d):
    return (torch.cat(flux(*q)) @ d).view(q.shape) + q


def with_directions(q, d):
    fluxes = torch.stack([torch.stack(flux(*q)), torch.stack(flux(q[1], q[0]))])
    return torch.einsum("rfen,rnm->fem", fluxes, torch.stack([d, d.exp()]))


def strong_form(q, d):
    slopes = torch.stack(flux(*q)) @ torch.stack([d, d.T])[:, None]
    return (slopes * q[:, None, :, :1]).sum(0)


def chained(q, d):
    samples = q @ torch.cat([d] * 6, 1)  # more columns than one tile has
    return torch.stack(flux(*samples)) @ torch.cat([d.T] * 6) - q @ d


def accumulated(q, d):
    total = first(q, d)
    total -= first(q * q, d.T)
    return total


def with_branches(q, d):
    u, v = q[0].clamp(-0.1, 0.7), q[1].abs() ** 1.4
    return torch.stack([torch.where(u > v, u, 0.3), torch.sigmoid(u).maximum(v) * (u < 0)]) @ d


def with_many_fields(q, d):
    return torch.stack([q[0] * at + q[1] for at in range(19)]) @ d


def assigned(q, d):
    fluxes, rate = torch.zeros_like(q), torch.empty_like(q)
    fluxes[0], fluxes[-1, ...] = flux(*q)
    for field in range(2):
        rate[field] = fluxes[field] @ d
    return rate


def with_reductions(q, d):
    return (q * q.abs().amax(0) + q.amin(0) - q.mean(0) + q.norm(dim=0)) @ d


def with_vectors(q, d):
    vectors = q.view(2, COUNT, 2, 3)
    curl = torch.linalg.cross(vectors, vectors.flip(0, 2)).flatten(2)
    return (curl @ d).flip(-1).view(2, COUNT, 3, 2).flip(2).flatten(2) + q


@pytest.mark.parametrize(
    "fn",
    [
        last,
        from_the_left,
        separate,
        flattened,
        with_directions,
        strong_form,
        chained,
        accumulated,
        with_branches,
        with_many_fields,
        assigned,
        with_reductions,
        with_vectors,
    ],
)
def test_spellings(fn):
    q, d = state()
    q = q.permute(1, 2, 0).contiguous() if fn in (last, from_the_left) else q
    backend = check(fn, [q, d])
    assert backend.applied["elements"] == 1
    for name in ("mm", "bmm", "select_scatter", "amax", "amin", "mean", "sum", "index"):
        assert not backend.calls(name)


def test_a_sum_over_directions_and_nodes_computes_each_node_once():
    [plan] = plans(check(with_directions, state()))
    assert [phase.width for phase in plan.phases] == [NODES]


@pytest.mark.parametrize(
    ("equation", "depth"),
    [
        ("rde,rnm,fen->dfem", NODES),
        ("rde, rnm, dfen -> fem", 2 * NODES),
        ("e,nm,fen->fem", NODES),
        ("rdem,rnm,fen->dfem", NODES),
    ],
)
def test_a_metric_in_an_einsum_leaves_the_matrix_shared(equation, depth):
    def fn(metric, d, q):
        return torch.einsum(equation, metric, d, q * q.sum(0))

    sizes = {"e": COUNT, "n": NODES, "m": NODES}
    terms = equation.replace(" ", "").split("->")[0].split(",")
    [plan] = plans(check(fn, [doubles(*(sizes.get(c, 2) for c in term)) for term in terms]))
    assert {(p.fields, p.depth) for p in plan.products} == {(2, depth)}


def test_a_viscous_term_with_its_metric_in_einsums_pays():
    def fn(metric, d, q):
        slopes = torch.einsum("rde,rnm,fen->dfem", metric, d, q)
        return torch.einsum("rde,rnm,dfen->fem", metric, d, slopes * q[0])

    shapes = (3, 3, 48_000), (3, 20, 20), (4, 48_000, 20)
    report = explain(fn, [torch.empty(s, dtype=torch.float64, device="meta") for s in shapes])
    assert report.applied["elements"] == 1


def test_float32_through_inductor():
    q, d = state(torch.float32)
    assert check(chained, [q, d]).applied["elements"] == 1
    fields, _ = flux(*q)
    torch.testing.assert_close(compile_for_real(separate)(q, d)[0], fields @ d)


def lifted(q, d, own, slots, others, given):
    inner = torch.stack(flux(*q.flatten(1)[:, own]))
    faces = q.new_full((2, 2 * COUNT, 3), 0.5).index_copy(1, others[:9], given[:, :9])
    faces = faces.index_copy(1, slots, inner).index_copy(1, others[9:], given[:, 9:])
    return faces.view(q.shape) @ d


def faces():
    """Some slots are written twice, and some never. An index may count from the end."""
    own = torch.randint(-COUNT * NODES, COUNT * NODES, (400, 3), device=DEVICE)
    slots, others = (torch.randperm(2 * COUNT, device=DEVICE)[:count] for count in (400, 60))
    return [own, slots, others, doubles(2, 60, 3)]


def test_the_last_scatter_to_a_slot_wins():
    backend = check(lifted, [*state(), *faces()])
    assert len(backend.calls("slot_writers")) == 1
    assert not backend.calls("index")


@pytest.mark.parametrize("pieces", [1, 2])
def test_assignments_to_slots_count_from_the_end(pieces):
    def fn(q, d, own, slots, others, given):
        places = own.abs().view(1, -1).expand(2, -1) // 2
        faces = q.new_zeros(2, 2 * COUNT, 3)
        inner = torch.stack(flux(*q.flatten(1).gather(1, places)))
        faces[:, slots.view(20, 20) - 2 * COUNT] = inner.view(2, 20, 20, 3)
        if pieces == 2:
            faces[..., others.int(), :] = given
        return faces.view(q.shape) @ d

    backend = check(fn, [*state(), *faces()])
    assert len(backend.calls("slot_writers")) == 1
    assert not backend.calls("index_put") + backend.calls("gather")


def test_assignments_see_the_writes_around_them():
    def value_changes(q, d):
        fields, product = torch.empty_like(q), q[0] * q[1]
        fields[0] = product
        product += 1
        fields[1] = product
        return first(fields, d)

    def viewed_early(q, d):
        fields = torch.zeros_like(q)
        early = fields[1]
        fields[0], fields[1] = flux(*q)
        return first(fields * early, d)

    def written_late(q, d):
        fields = torch.empty_like(q)
        fields[0], fields[1] = flux(*q)
        view, before = fields[0], fields * fields[1]
        view += 1
        return first(before, d) + fields

    for fn in (value_changes, viewed_early, written_late):
        check(fn, state())


def test_a_gather_from_joined_fluxes_computes_the_largest_piece_in_place():
    """This is how the array context brings the fluxes of all faces together."""

    def fn(q, d, own, slots, others, given):
        inner = flux(*(field.flatten()[own] for field in q))
        places = torch.arange(COUNT * NODES, device=q.device).view(COUNT, NODES) * 7 % 1380
        tables = (
            torch.cat([a.flatten(), b.flatten().sin()]) for a, b in zip(inner, given, strict=True)
        )
        return [table[places] @ d for table in tables]

    backend = check(fn, [*state(), *faces()])
    assert not backend.calls("index") + backend.calls("cat")
    assert len(backend.calls("sin")) == 2


def test_a_gather_of_a_product_waits_for_the_next_kernel():
    def fn(q, d, own):
        return first(first(q, d).flatten(1)[:, own], d)

    own = torch.randint(COUNT * NODES, (COUNT, NODES), device=DEVICE)
    assert check(fn, [*state(), own]).applied["elements"] == 2


def test_a_product_may_be_copied_to_be_gathered():
    def fn(q, d, own):
        slopes = torch.einsum("nm,fen->fme", d, torch.stack(flux(*q))).mT.exp()
        return first(slopes.mT.reshape(2, -1)[:, own], d), slopes * 2

    own = torch.randint(COUNT * NODES, (COUNT, NODES), device=DEVICE)
    assert check(fn, [*state(), own]).applied["elements"] == 2


@pytest.mark.parametrize("nodes", [NODES, 17])
def test_a_matrix_for_each_element_is_left_outside(nodes):
    def fn(q, d, inverse_mass):
        return torch.einsum("enm,fem->fen", inverse_mass, first(q, d))

    given = doubles(2, COUNT, nodes), doubles(nodes, nodes), doubles(COUNT, nodes, nodes)
    assert check(fn, given).applied["elements"] == 1


@pytest.mark.parametrize("nodes", [3, NODES])
def test_a_reduction_over_the_nodes_does_not_stop_the_kernel(nodes):
    def fn(q, d):
        return first(q * q, d), first(q, d).mean(-1)

    backend = check(fn, [doubles(2, COUNT, nodes), doubles(nodes, nodes)])
    assert backend.applied["elements"] == 1
    assert bool(backend.calls("mean")) == (nodes > 3)


def test_one_column_of_a_long_product():
    def fn(q, d):
        modes = first(q, d)
        return modes - 0.5 * modes[..., 3:4]

    assert check(fn, [doubles(2, COUNT, 17), doubles(17, 17)]).applied["elements"] == 1


def test_a_gradient_that_starts_after_the_products_is_left_outside():
    def learned(q, d, weight):
        return first(q, d) * weight

    def frozen(q, d, weight):
        with torch.no_grad():
            rate = first(q * weight, d)
        return rate + q

    for fn in (learned, frozen):
        assert check(fn, [*state(), doubles(NODES).requires_grad_()]).applied["elements"] == 1


def test_work_that_waits_for_a_collective_stays_apart():
    def fn(q, d):
        received = internals.wait(q[:, :, :1] * 2)
        return first(q, d) + first(q * received, d.T)

    backend = run(fn, *state())
    [wait], kernels = backend.calls("wait_tensor"), backend.calls("element_blocks")
    assert [wait in kernel.all_input_nodes for kernel in kernels] == [False, True]


def test_work_that_only_a_later_kernel_reads_joins_it():
    def fn(q, d, own):
        return first(q * q, d.T) + first(first(q, d).flatten(1)[:, own], d)

    own = torch.randint(COUNT * NODES, (COUNT, NODES), device=DEVICE)
    depths = [p.depth for plan in plans(check(fn, [*state(), own])) for p in plan.products]
    assert depths == [NODES, 2 * NODES]


def test_products_that_are_needed_anyway_are_added():
    def fn(q, d):
        u, v = q[0] @ d, q[1] @ d
        return torch.stack([u * v, (u - v) * u]) @ d

    [plan] = plans(check(fn, state()))
    assert [(p.fields, p.depth) for p in plan.products] == [(2, NODES), (2, NODES)]


def test_a_long_product_with_a_vector_is_left_outside():
    def fn(q, d):
        fields = first(q, d)
        return fields, fields[0] @ d[0]

    backend = check(fn, [doubles(2, COUNT, 17), doubles(17, 17)])
    assert backend.applied["elements"] == 1


def test_rounds_share_the_buffer():
    def fn(q, d):
        return first(first(first(q, d), d), d)

    [plan] = plans(check(fn, state()))
    assert len(plan.regions) == 5
    assert plan.buffer == 2 * 12 + 2 * NODES  # one product's operand, padded, and its result


@pytest.mark.parametrize(("count", "kernels"), [(60_000, 2), (2_000, 0)])
def test_a_small_set_gets_a_kernel_only_beside_one_that_pays(count, kernels):
    def fn(q, few, d):
        return first(q, d) + first(q * q, d.T), first(few, d)

    shapes = (2, count, 20), (2, 500, 20), (20, 20)
    report = explain(fn, [torch.empty(s, dtype=torch.float64, device="meta") for s in shapes])
    assert report.applied.get("elements", 0) == kernels


def test_a_long_flux_is_cut_into_stages(monkeypatch):
    monkeypatch.setattr(profit, "ELEMENTS_PHASE_SIZE", 3)
    [plan] = plans(check(with_branches, state()))
    assert len(plan.phases) > 2
    assert max(phase.work for phase in plan.phases) <= 3


@pytest.mark.parametrize(("length", "is_shared"), [(10, True), (100, False)])
def test_long_work_is_left_to_inductor_if_others_need_it_or_it_is_very_long(length, is_shared):
    def fn(q, d):
        temperature = q[0]
        for _ in range(length):
            temperature = (temperature + q[1]).sin()
        return first(q * temperature, d), *[temperature] * is_shared

    backend = check(fn, state())
    [call] = backend.calls("element_blocks")
    sines = sum(value.op == "sin" for value in read_block(call.args[1]).values)
    assert sines + len(backend.calls("sin")) == length
    assert 0 < sines < length or is_shared


def test_a_result_that_is_read_early_and_an_input_that_is_written():
    def read_early(q, d):
        u, v = flux(*q)
        largest = (u @ d).amax(1)
        return largest, v @ d

    def written(q, d):
        fields = torch.stack(flux(*q))
        q[0] += 1
        return fields @ d + q

    assert check(read_early, state()).applied["elements"] == 1
    assert "may be written" in check(written, state()).reasons("elements")


def test_operands_may_have_any_strides():
    q, d = state()
    [call] = check(first, [q, d]).calls("element_blocks")
    operands = [d if node.meta["val"].ndim == 2 else q for node in call.args[0]]
    [result] = element_blocks([each.mT.contiguous().mT for each in operands], call.args[1])
    assert error(result, first(q, d)) < 1e-13


# Each keeps the shape of a state. They leave arithmetic on indices that does not cancel.
MOVES = [
    "{a}.transpose(1, 2).reshape(q.shape)",
    "{a}.flatten(1)[:, own]",
    "{a}[:, slots]",
    "{a}.index_copy(1, slots[:200], {b}[:, 57:])",
    "torch.cat([{a}[..., 1:], {b}[..., :1]], -1)",
    "torch.cat([{a}[:, 100:], {b}[:, :100]], 1)",
    "torch.stack([{a}, {b}], -1).flatten(2)[..., 3:9]",
    "torch.stack([{a}, {b}], 1).flatten(0, 1)[::2]",
    "torch.einsum('fen,gen->fen', {a}, {b})",
    "({a} + 0).mul_({b})",
    "first({a}, d) - {b} @ d.T",
]


@pytest.mark.parametrize("seed", range(12))
def test_random_moves_of_data(seed):
    chance, names, lines = random.Random(seed), ["q"], ["def fn(q, d, own, slots):"]
    for move in chance.choices(MOVES, k=4):
        lines.append(f"    v{len(names)} = {move.format(a=names[-1], b=chance.choice(names))}")
        names.append(f"v{len(names)}")
    exec("\n".join([*lines, f"    return first({names[-1]}, d)"]), scope := dict(globals()))
    own = torch.randint(COUNT * NODES, (COUNT, NODES), device=DEVICE)
    backend = check(scope["fn"], [*state(), own, torch.randperm(COUNT, device=DEVICE)])
    assert "elements" in backend.applied, backend.reasons("elements")


def test_an_untested_triton_is_declined(monkeypatch):
    monkeypatch.setitem(versions.TESTED, "triton", ((3, 0), (3, 1)))
    assert "is untested" in check(first, state()).reasons("elements")


def test_near_misses():
    q, d = state()
    assert "gradient" in check(first, [q, d.clone().requires_grad_()]).reasons("elements")
    assert "dynamic=False" in check(first, [q, d], dynamic=True).reasons("elements")
    layers = check(lambda q, d: (q @ d).relu() @ d.T, [q, d])
    assert "elements" not in layers.applied


@pytest.mark.parametrize(
    ("nodes", "count", "reason"),
    [(20, 60_000, None), (20, 20_000, "MiB of traffic"), (200, 60_000, "its matmuls")],
)
def test_where_it_pays(nodes, count, reason):
    def fn(q, d):
        return first(q, d) + first(q * q, d.T)

    shapes = (2, count, nodes), (nodes, nodes)
    report = explain(fn, [torch.empty(s, dtype=torch.float64, device="meta") for s in shapes])
    reasons = [each.reason for each in report.declined if each.rule == "elements"]
    assert ("elements" in report.applied) == (reason is None)
    assert reason is None or reason in reasons[0]


def test_too_many_fields_for_shared_memory_are_declined():
    def fn(q, d):
        return sum(with_many_fields(q * at, d * at) for at in range(1, 9))

    shapes = (2, 60_000, 20), (20, 20)
    report = explain(fn, [torch.empty(s, dtype=torch.float64, device="meta") for s in shapes])
    assert any("hold only 9 elements" in each.reason for each in report.declined)


@pytest.mark.skipif(DEVICE == "cuda", reason="the interpreter skips assertions")
def test_an_index_out_of_range_touches_no_other_memory():
    own, slots, others, given = faces()
    own[5, 1], slots[7] = 1 << 40, -(1 << 40)
    compiled = torch.compile(lifted, backend=Traced(), dynamic=False)
    assert compiled(*state(), own, slots, others, given).isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("field", ["own", "slots"])
def test_an_index_out_of_range_trips_a_device_side_assertion(field):
    program = (
        "import torch, meshfuse; from meshfuse.bench import boundaries as b;"
        f"given = b.arguments(300, 1, 'cuda'); given[4].{field}[5] = 1 << 32;"
        f"print(torch.compile(b.right_hand_side, backend='meshfuse', options={FORCE})(*given))"
    )
    finished = run_python("-c", program)
    assert "meshfuse: index out of range" in finished.stdout + finished.stderr


@pytest.mark.gpu
def test_many_blocks_give_the_same_bits_every_run():
    given = boundaries.arguments(48_001, 2, DEVICE)
    compiled = compile_for_real(boundaries.right_hand_side, dynamic=False)
    results = [compiled(*given) for _ in range(5)]
    assert error(results[0], boundaries.right_hand_side(*given)) < 1e-13
    assert all(torch.equal(results[0], result) for result in results)
