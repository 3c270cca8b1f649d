"""What the ranks of the tests run."""

import itertools
import os
import signal
import time

import numpy as np
import torch
from torch.distributed.device_mesh import init_device_mesh

from meshfuse import dg, distributed
from meshfuse.dg.mesh import mapped
from meshfuse.distributed.world import gather, sum_gradients
from support.distributed.ranks import command


def message_passing(nodes, compiled):
    """Two rounds over a batch, against the whole graph. The last rank owns nothing."""
    torch.manual_seed(0)
    senders, receivers = torch.randint(nodes, (2, 4 * nodes))
    whole = torch.randn(2, nodes, 3, dtype=torch.float64, requires_grad=True)

    def rounds(x, senders, receivers, extend, add_back):
        source = extend(x, 1)
        x = x.index_add(1, receivers, source[:, senders].sin())
        return add_back(torch.zeros_like(source).index_add(1, senders, x[:, receivers].cos()), 1)

    expected = rounds(whole, senders, receivers, lambda x, _: x, lambda x, _: x)
    [gradient] = torch.autograd.grad(expected.square().sum(), whole)
    with distributed.start() as world:
        owners = distributed.partition(senders, receivers, nodes, max(world.size - 1, 1))
        part = distributed.Part(senders, receivers, owners, world.rank, world.size)
        halo, x = part.exchange(world.group).to(world.device), whole[:, part.owned].to(world.device)
        step = torch.compile(rounds, backend="meshfuse", fullgraph=True, disable=not compiled)
        ends = part.senders.to(world.device), part.receivers.to(world.device)
        ours = step(x, *ends, halo, halo.add_back)
        torch.testing.assert_close(ours.cpu(), expected[:, part.owned])
        [own] = torch.autograd.grad(ours.square().sum(), x)
        torch.testing.assert_close(own.cpu(), gradient[:, part.owned])


def documented(code):
    torch.manual_seed(0)
    x, (senders, receivers) = torch.randn(30, 3), torch.randint(30, (2, 120))
    scope = {"torch": torch, "x": x, "senders": senders, "receivers": receivers}
    with torch.compiler.set_stance("force_eager"):
        exec(code, scope)
    expected = x.index_add(0, receivers, x[senders].tanh())
    torch.testing.assert_close(scope["y"].cpu(), expected[scope["part"].owned])


def to_itself():
    """Through NCCL, where there is one GPU."""
    torch.distributed.init_process_group("cpu:gloo,cuda:nccl")
    with distributed.start() as world:
        sent = torch.tensor([3, 0, 3], device=world.device)
        halo = distributed.Halo(sent, [3], [3], world.group)
        x = torch.randn(5, 4, device=world.device, requires_grad=True)
        ours = torch.compile(lambda x: halo(x.sin()) * 2, backend="meshfuse", fullgraph=True)(x)
        expected = torch.cat([x, x[sent]]).sin() * 2
        torch.testing.assert_close(ours, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, expected)))


def golden_graphcast(schedule, compiled=False):
    from support.graphcast import weather

    expected = dict(np.load(weather.GOLDEN / "loss_and_grads.npz"))
    with distributed.start() as world:
        model, history, start, truth = weather.build(schedule=schedule, world=world)
        if compiled:
            model.compile(backend="meshfuse", options={"meshfuse.force": True})
        with torch.no_grad():
            frames = list(model.rollout(history, start, 3, truth))
        bands = [{name: gather(world, f[name]) for name in sorted(f)} for f in frames]
        if world.rank == 0:
            whole = [{name: torch.cat(parts, 2) for name, parts in f.items()} for f in bands]
            assert weather.deviation(weather.as_dataset(whole)) < weather.TOLERANCE
        for steps, suffix in ((1, ""), (3, "_3step"))[: 1 if compiled else 2]:
            model.zero_grad()
            (loss := model.loss(history, start, truth[:steps])).backward()
            sum_gradients(world, model.parameters())
            assert abs(world.sum(loss).item() / expected[f"loss{suffix}"] - 1) < 1e-5
            errors = weather.gradient_errors(model, expected, f"grad{suffix}")
            assert errors.max() < weather.TOLERANCE


def failing(rank, how):
    """The others wait in a collective, but for rank 2, which is busy."""
    with distributed.start() as world:
        world.sum(torch.ones(1))
        if world.rank == rank:
            {"bug": lambda: 1 / 0, "kill": lambda: os.kill(os.getpid(), 9), "hang": _rest}[how]()
        if world.rank == 2:
            _rest()
        world.sum(torch.ones(1))


def failing_late(how):
    with distributed.start() as world:
        world.sum(torch.ones(1))
        if world.rank == 0 and how == "frozen":
            os.kill(os.getpid(), signal.SIGSTOP)
        if world.rank == 0:
            _rest()


def bad_fifth_read(*arguments):
    from meshfuse.graphcast import InputError
    from meshfuse.graphcast.training.samples import Samples

    read, calls = Samples.read, itertools.count()

    def unreliable(samples, positions, *move):
        if move and os.environ["RANK"] == "1" and next(calls) == 4:
            raise InputError("a frame has NaNs")
        return read(samples, positions, *move)

    Samples.read = unreliable
    command(*arguments)


def _rest():
    time.sleep(600)


def starting_twice(folder):
    for _ in range(2):
        with distributed.start() as world:
            assert world.sum(torch.ones(1)) == world.size
            own = folder / f"rank-{world.rank}" if world.rank else folder
            assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(own)


def under_launcher(rank_names, size_names):
    rank, size = os.environ.pop("RANK"), os.environ.pop("WORLD_SIZE")
    del os.environ["MASTER_ADDR"]
    os.environ.update(dict.fromkeys(rank_names, rank) | dict.fromkeys(size_names, size))
    with distributed.start() as world:
        assert (world.rank, world.sum(torch.ones(1))) == (int(rank), int(size))


def checking_the_store():
    """NCCL reads its communicator's identity from the group's store, with the store's time-out."""
    from meshfuse.distributed import startup

    watch, while_meeting = startup.Watch, []

    def noting(launch, store, hosts):
        while_meeting.append(store.timeout.total_seconds())
        return watch(launch, store, hosts)

    startup.Watch = noting
    for _ in range(2):
        with distributed.start() as world:
            assert world.group.get_group_store().timeout.total_seconds() == 1800
    assert while_meeting == [120, 120]


def shuffled_periodic_mesh():
    box = dg.box(3, 3)
    new = np.random.default_rng(0).permutation(len(box.vertices))
    faces = {name: new[box._faces()[slots]] for name, slots in box.named.items()}
    mesh = dg.Mesh(box.vertices[new.argsort()], new[box.elements], faces)
    _compare_rates(mesh, 3, dg.Wave(), {"x0": dg.Periodic("x1"), "z1": dg.Periodic("z0")})


def rotated_mesh_with_a_plate():
    box = dg.box(4, 2)  # vertex 5 i + j is at (i / 4, j / 4)
    plate, turned = [(10 + j, 11 + j) for j in range(4)], [(5 * j, j) for j in range(5)]
    mesh = dg.Mesh(box.vertices, box.elements, {"plate": plate}, periodic=[turned])
    _compare_rates(mesh, 2, dg.Wave(), {"plate": dg.Wall()})


def curved_mesh():
    mesh = mapped(dg.box(2, 3), 2, lambda points: points + 0.1 * np.roll(points, 1, 1) ** 2)
    _compare_rates(mesh, 2, dg.Wave())


def _compare_rates(*problem):
    whole = dg.Discretisation(*problem)
    shape = len(whole.points) + 1, *whole.points.shape[1:]
    state = torch.randn(shape, generator=torch.manual_seed(0)).double()
    with distributed.start() as world:
        space = dg.Discretisation(*problem, world=world)
        ours = space.rate(state[:, space.elements].to(world.device), None).cpu()
        expected = whole.rate(state, None)[:, space.elements]
        torch.testing.assert_close(ours, expected, rtol=1e-12, atol=1e-11)


def fully_sharded():
    """Each rank has a mesh of its own, and a shard of every step's weights."""
    from torch.distributed.fsdp import fully_shard

    from support import Traced, graph
    from support.networks import Network

    with distributed.start() as world:
        torch.manual_seed(0)
        network, meshes = Network(2), [graph(grad=False) for _ in range(world.size)]

        def loss(mesh):
            return sum(output.sin().sum() for output in network(*mesh))

        expected = torch.autograd.grad(sum(map(loss, meshes)) / world.size, [*network.parameters()])
        backend, ranks = Traced(), init_device_mesh(world.device.type, (world.size,))
        for step in network.steps:
            step.compile(backend=backend)
            fully_shard(step, mesh=ranks)
        fully_shard(network, mesh=ranks)
        loss(meshes[world.rank]).backward()
        ours = [parameter.grad.to_local() for parameter in network.parameters()]
        shards = [grad.chunk(world.size)[world.rank] for grad in expected]
        torch.testing.assert_close(ours, shards, rtol=1e-3, atol=1e-3)
        assert backend.applied["affine"]
