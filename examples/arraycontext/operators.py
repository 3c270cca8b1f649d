"""grudge's and MIRGE-Com's operators on a box, for any array context.

    mpiexec -n 2 python -m mpi4py operators.py --mpi wave navier-stokes

prints each one's largest error against the NumPy context after ten steps, eager and compiled.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from arraycontext import ArrayContext, flatten
from grudge import op
from grudge.array_context import MPINumpyArrayContext, NumpyArrayContext
from grudge.discretization import DiscretizationCollection
from grudge.dof_desc import DISCR_TAG_BASE, DISCR_TAG_QUAD, BoundaryDomainTag
from grudge.models import euler, wave
from meshmode.mesh import BTAG_ALL, Mesh
from meshmode.mesh.generation import generate_regular_rect_mesh
from meshmode.mesh.processing import partition_mesh
from mirgecom import boundary
from mirgecom.discretization import create_discretization_collection
from mirgecom.eos import IdealSingleGas
from mirgecom.euler import euler_operator
from mirgecom.fluid import make_conserved
from mirgecom.gas_model import GasModel, make_fluid_state
from mirgecom.integrators import rk4_step
from mirgecom.navierstokes import ns_operator
from mirgecom.transport import SimpleTransport
from pytools.obj_array import new_1d

from meshfuse.arraycontext import TorchArrayContext

STEPS, STEP = 10, 1e-3
TOLERANCE = 1e-11

Problem = tuple[Callable[..., Any], Any]  # a right-hand side of time and state, and a first state


def box(cells: int, dim: int = 3) -> Mesh:
    """Of 6 * cells**3 tetrahedra."""
    sides = {
        "inlet": ["-x"],
        "outlet": ["+x"],
        "wall": [s + a for a in "yz"[: dim - 1] for s in "+-"],
    }
    return generate_regular_rect_mesh(
        a=(0,) * dim, b=(1,) * dim, nelements_per_axis=(cells,) * dim, boundary_tag_to_face=sides
    )


def centres(mesh: Mesh) -> np.ndarray:
    return mesh.vertices[:, mesh.groups[0].vertex_indices].mean(-1)


def wedges(mesh: Mesh, count: int) -> np.ndarray:
    """Each element's rank. The parts are unequal, and have unequal numbers of neighbours."""
    x, y = centres(mesh)[:2]
    return np.minimum((x**1.2 * 0.7 + y * 0.3) * count, count - 1).astype(int)


def discretise(
    actx: ArrayContext, mesh: Mesh, order: int, comm: Any = None, owners: np.ndarray | None = None
) -> DiscretizationCollection:
    if comm is not None and comm.size > 1:
        owners = wedges(mesh, comm.size) if owners is None else owners
        parts = {rank: np.flatnonzero(owners == rank) for rank in range(comm.size)}
        mesh = partition_mesh(mesh, parts, return_parts=[comm.rank])[comm.rank]
    return create_discretization_collection(actx, mesh, order)


def _gas(actx: ArrayContext, x: np.ndarray) -> tuple[Any, Any, np.ndarray]:
    """Density, energy and momentum, all varying."""
    bump = actx.np.exp(-8 * np.dot(x - 0.4, x - 0.4))
    mass = 1 + 0.2 * bump
    velocity = new_1d([0.1 * (at + 1) + 0.1 * actx.np.sin(3 * x[at - 1]) for at in range(len(x))])
    return mass, (1 + 0.3 * bump) / 0.4 + mass * np.dot(velocity, velocity) / 2, mass * velocity


def grudge_wave(actx: ArrayContext, dcoll: DiscretizationCollection) -> Problem:
    x = actx.thaw(dcoll.nodes())
    bump = actx.np.exp(-8 * np.dot(x - 0.4, x - 0.4))
    model = wave.WeakWaveOperator(
        dcoll,
        1.0,
        source_f=lambda actx, dcoll, t: actx.np.sin(30 * t) * bump,
        flux_type="upwind",
        comm_tag=1,
    )
    return model.operator, new_1d([bump, *(0.1 * x * bump)])


def grudge_euler(actx: ArrayContext, dcoll: DiscretizationCollection) -> Problem:
    """With overintegration."""
    mass, energy, momentum = _gas(actx, actx.thaw(dcoll.nodes()))
    walls = {BTAG_ALL: euler.InviscidWallBC()}
    model = euler.EulerOperator(dcoll, walls, quadrature_tag=DISCR_TAG_QUAD)
    state = euler.ConservedEulerField(mass=mass, energy=energy, momentum=momentum)
    return partial(model.operator, actx), state


def mirgecom(
    operator: Callable[..., Any],
    gas: GasModel,
    wall: Any,
    actx: ArrayContext,
    dcoll: DiscretizationCollection,
) -> Problem:
    mass, energy, momentum = _gas(actx, actx.thaw(dcoll.nodes()))
    far = boundary.FarfieldBoundary(1.0, np.full(dcoll.dim, 0.1), 1.0)
    sides = {"inlet": far, "outlet": far, "wall": wall}
    sides = {BoundaryDomainTag(name): side for name, side in sides.items()}

    def rhs(t: float, cv: Any) -> Any:
        state = make_fluid_state(cv, gas)
        return operator(
            dcoll,
            state=state,
            gas_model=gas,
            boundaries=sides,
            time=t,
            quadrature_tag=DISCR_TAG_BASE,
        )

    return rhs, make_conserved(dcoll.dim, mass=mass, energy=energy, momentum=momentum)


AIR = IdealSingleGas(gas_const=1.0)
VISCOUS = GasModel(AIR, SimpleTransport(viscosity=1e-2, thermal_conductivity=1e-2))
CASES = {
    "wave": grudge_wave,
    "grudge-euler": grudge_euler,
    "euler": partial(mirgecom, euler_operator, GasModel(AIR), boundary.AdiabaticSlipBoundary()),
    "navier-stokes": partial(
        mirgecom, ns_operator, VISCOUS, boundary.AdiabaticNoslipWallBoundary()
    ),
}


def advance(
    actx: ArrayContext, case: str, dcoll: DiscretizationCollection, compiled: bool = False
) -> tuple[np.ndarray, float]:
    """Each field after the steps, and the norm of the first."""
    rhs, state = CASES[case](actx, dcoll)
    rhs = actx.compile(rhs) if compiled else rhs
    for step in range(STEPS):
        state = rk4_step(state, step * STEP, STEP, rhs)
    norm = op.norm(dcoll, state[0] if case == "wave" else state.mass, 2)
    return actx.to_numpy(flatten(state, actx)), float(actx.to_numpy(norm))


def parity(case: str, context: type, comm: Any, mesh: Mesh, order: int) -> np.ndarray:
    """The largest errors, eager and compiled, relative to the largest value."""
    host = MPINumpyArrayContext(comm) if comm else NumpyArrayContext()
    expected, norm = advance(host, case, discretise(host, mesh, order, comm))
    actx, errors = context(comm), []
    for compiled in (False, True):
        values, ours = advance(actx, case, discretise(actx, mesh, order, comm), compiled)
        errors.append(np.max([*abs(values - expected) / abs(expected).max(), abs(ours / norm - 1)]))
    return np.max(comm.allgather(errors), 0) if comm else np.array(errors)


def uncompiled_context() -> type:
    """One that rewrites the graph as usual, and runs it without Inductor."""
    from meshfuse.arraycontext.program import shrink

    return type("Quick", (TorchArrayContext,), {"_backend": staticmethod(shrink)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--cells", type=int, default=3)
    parser.add_argument("--order", type=int, default=3)
    parser.add_argument("--mpi", action="store_true")
    parser.add_argument("--quick", action="store_true", help="run the graph without Inductor")
    options, comm = parser.parse_args(), None
    if options.mpi:
        from mpi4py.MPI import COMM_WORLD as comm
    context = uncompiled_context() if options.quick else TorchArrayContext
    for case in options.cases:
        start = time.perf_counter()
        errors = parity(case, context, comm, box(options.cells), options.order)
        if not comm or comm.rank == 0:
            print(
                f"{case} on {comm.size if comm else 1} x {context().device}: "
                f"eager {errors[0]:.1e}, compiled {errors[1]:.1e} "
                f"({time.perf_counter() - start:.0f} s)",
                flush=True,
            )
        assert all(errors <= TOLERANCE), errors


if __name__ == "__main__":
    warnings.simplefilter("ignore", DeprecationWarning)
    main()
