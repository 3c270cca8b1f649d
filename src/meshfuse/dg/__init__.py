"""A nodal discontinuous Galerkin solver on triangles and tetrahedra, in plain PyTorch."""

from meshfuse.extras import require_extra

require_extra("dg", "meshio", "modepy", "scipy")

from meshfuse.dg.boundaries import FarField, Outlet, Periodic, Wall  # noqa: E402
from meshfuse.dg.discretisation import Discretisation  # noqa: E402
from meshfuse.dg.equations import Euler, Wave  # noqa: E402
from meshfuse.dg.errors import InputError, SolutionError  # noqa: E402
from meshfuse.dg.gmsh import read_gmsh  # noqa: E402
from meshfuse.dg.mesh import Mesh, box  # noqa: E402
from meshfuse.dg.probes import Probes  # noqa: E402
from meshfuse.dg.solver import Solver, State  # noqa: E402
from meshfuse.dg.storage import read_initial, read_restart, write_restart, write_vtu  # noqa: E402

__all__ = [
    "Discretisation",
    "Euler",
    "FarField",
    "InputError",
    "Mesh",
    "Outlet",
    "Periodic",
    "Probes",
    "SolutionError",
    "Solver",
    "State",
    "Wall",
    "Wave",
    "box",
    "read_gmsh",
    "read_initial",
    "read_restart",
    "write_restart",
    "write_vtu",
]
