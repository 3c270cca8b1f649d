"""A mesh with nodes of some order: its geometry, its integrals, and the right-hand side."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from meshfuse.arrays import Doubles, Integers
from meshfuse.dg.boundaries import Condition, FarField, Field, Outlet, Wall, evaluate
from meshfuse.dg.curves import Curves
from meshfuse.dg.equations import Equation, Euler, reflected, rotated
from meshfuse.dg.errors import InputError, place
from meshfuse.dg.geometry import barycentric_gradients, signed_volumes
from meshfuse.dg.joining import JoinedMesh, divide
from meshfuse.dg.lattice import PeriodicBox
from meshfuse.dg.mesh import Mesh, require_size
from meshfuse.dg.metrics import element_metrics, outward_normals
from meshfuse.dg.reference import MAX_ORDER, reference
from meshfuse.dg.topology import Domain, Piece, slots_of
from meshfuse.distributed.halo import Halo
from meshfuse.distributed.world import World, first_problem

MAX_NODES = 100_000_000
_POINTS_AT_ONCE = 1 << 20  # of the quadrature


class _Faces(NamedTuple):
    """Faces that are all straight, or all curved.

    The flux of straight ones is taken at their nodes. On curved ones that would cost one order of
    accuracy, so they have a quadrature, with a normal and a scale for each of its samples.
    """

    slots: Tensor  # [faces], among all faces of all elements
    own: Tensor  # [faces, face nodes], among all nodes
    normals: Tensor  # [dim, faces, 1]
    scales: Tensor  # [faces, 1]: the face's measure over the element's
    rotations: Tensor | None = None  # [dim, dim, faces, 1], for the vector across a periodic face
    to_samples: Tensor | None = None  # [face nodes, samples]
    from_samples: Tensor | None = None

    def sampled(self, values: Tensor) -> Tensor:
        """Nodal values [..., faces, face nodes] at the points where the flux is taken."""
        return values if self.to_samples is None else values @ self.to_samples


class _Curved(NamedTuple):
    """A rank's curved elements. Measures are relative to the straight element's volume."""

    elements: Tensor
    metric: Tensor  # [dim, dim, elements, samples]
    jacobians: Tensor  # [elements, nodes]
    inverse_jacobians: Tensor  # [elements, samples]
    stiffness: Tensor  # [dim, samples, nodes]
    to_samples: Tensor
    from_samples: Tensor


class Discretisation:
    """`equation` on `mesh` with polynomials of `order`. A state is [fields, elements, nodes].

    A condition reaches every face of its group, and inner faces from both sides. Outer faces that
    no condition names are periodic if the mesh says so, and otherwise take `default`.
    In a `world` of several ranks, each holds the state of its own `elements`.
    """

    def __init__(
        self,
        mesh: Mesh | PeriodicBox,
        order: int,
        equation: Equation,
        conditions: Mapping[str, Condition] | None = None,
        *,
        default: Wall | FarField | Outlet = Wall(),  # noqa: B008
        device: torch.device | str | None = None,
        world: World | None = None,
    ) -> None:
        if not isinstance(order, int) or not 1 <= order <= MAX_ORDER:
            raise InputError(f"the order must be from 1 to {MAX_ORDER}, got {order!r}")
        self.device = torch.device(device or (world.device if world else "cpu"))
        self.world = world = world or World(device=self.device)
        conditions = conditions or {}
        has_outlet = any(isinstance(each, Outlet) for each in (*conditions.values(), default))
        if has_outlet and not isinstance(equation, Euler):
            raise InputError("an outlet sets the pressure of a gas; use `Euler`, or a far field")
        self.domain: Domain = (
            JoinedMesh(mesh, conditions, default) if isinstance(mesh, Mesh) else mesh
        )
        require_size(-(-self.domain.count // world.size))
        count = self.domain.count * math.comb(order + mesh.dim, order) // world.size
        if count > MAX_NODES:
            raise InputError(f"{count:,} nodes are more than the limit of {MAX_NODES:,} for a rank")
        if isinstance(mesh, Mesh):
            division = divide(self.domain, world)
        else:
            division = mesh.divide(world.rank, world.size)
        self.mesh, self.order, self.equation = mesh, order, equation
        self.elements = division.elements  # this rank's, by their numbers in the mesh
        self._reference = element = reference(mesh.dim, order)
        corners = self.domain.corners(self.elements)
        gradients = barycentric_gradients(corners)  # [dim + 1, dim, elements]
        self._points = np.einsum("nv,evd->den", element.nodes, corners)
        self._outward = -gradients.transpose(1, 2, 0).reshape(mesh.dim, -1)  # [dim, faces]
        self._curves: Curves | None = None
        self._curved_slots = np.empty(0, np.int64)
        if isinstance(mesh, Mesh) and mesh.curves is not None:
            self._curves = curves = mesh.curves.among(self.elements)
            self._curved_slots = curves.face_slots()
            self._points[:, curves.elements] = curves.positions(element.nodes).transpose(2, 0, 1)

        self.points = self._tensor(self._points)  # [dim, elements, nodes]
        self.inradii = self._tensor(1 / np.linalg.norm(gradients, axis=1).sum(0))
        self._volumes = self._tensor(np.abs(signed_volumes(corners)))
        self._metric = self._tensor(gradients[1:, :, :, None])
        # Taken at the nodes, a flux that is not linear would cost up to one order of accuracy.
        self._to_samples = None if equation.is_linear else self._tensor(element.to_samples)
        stiffness = element.stiffness
        stiffness = stiffness if equation.is_linear else element.from_samples @ stiffness
        self._stiffness, self._lift = self._tensor(stiffness), self._tensor(-element.lift)  # inward
        self._curved = None if self._curves is None else self._measure(self._curves)
        if self._curved is not None:  # their volume terms are added later, with their own metric
            self._metric[:, :, self._curved.elements] = 0
        self._named_faces: dict[str, list[_Faces]] = {}
        sampling = element.to_face_samples, element.from_face_samples
        self._face_sampling = tuple(map(self._tensor, sampling))
        self._connect(Piece(self.domain, division, world.rank, world.size), conditions, default)

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(np.ascontiguousarray(values), device=self.device)

    def _measure(self, curves: Curves) -> _Curved | None:
        """The curved elements' geometry, if this rank has any. Their inradii shrink to fit."""
        element, (jacobians, terms) = self._reference, element_metrics(curves, self.order)
        sampled, terms = jacobians @ element.to_samples, terms @ element.to_samples
        problem = None
        if len(thin := curves.elements[(sampled <= 0).any(1)]):
            problem = (
                f"element {self.elements[thin[0]]} at {place(self._points[:, thin[0]].mean(1))} is "
                f"too strongly curved for order {self.order}; refine the mesh there, or raise the "
                "order"
            )
        if problem := first_problem(self.world, problem):
            raise InputError(problem)
        if not len(curves.elements):
            return None
        inradii = (sampled / np.linalg.norm(terms, axis=1).sum(0)).min(1)
        self.inradii[self._tensor(curves.elements)] = self._tensor(inradii)
        geometry = curves.elements, terms[1:], jacobians, 1 / sampled
        matrices = (
            element.from_samples @ element.stiffness,
            element.to_samples,
            element.from_samples,
        )
        return _Curved(*map(self._tensor, (*geometry, *matrices)))

    def _nodes_of(self, slots: Integers, twists: Integers | int = 0) -> Integers:
        (elements, faces), element = np.divmod(slots, self.mesh.dim + 1), self._reference
        own = element.face_nodes[:, element.twisted][faces, twists]
        nodes: Integers = elements[:, None] * len(element.nodes) + own
        return nodes

    def _by_shape(self, slots: Integers) -> list[Integers]:
        """The places among `slots` of the straight faces, and of the curved, if there are any."""
        is_curved = np.isin(slots, self._curved_slots)
        return [np.flatnonzero(kept) for kept in (~is_curved, is_curved) if kept.any()]

    def _faces(self, slots: Integers) -> _Faces:
        outward: Doubles = self._outward[:, slots, None]
        if is_curved := np.isin(slots, self._curved_slots).any():
            assert self._curves is not None
            outward = outward_normals(self._curves, self.order, slots)
            outward = outward @ self._reference.to_face_samples
        length = np.linalg.norm(outward, axis=0)
        arrays = slots, self._nodes_of(slots), outward / length, self.mesh.dim * length
        faces = _Faces(*map(self._tensor, arrays))
        if is_curved:
            to_samples, from_samples = self._face_sampling
            return faces._replace(to_samples=to_samples, from_samples=from_samples)
        return faces

    def _joined_faces(self, piece: Piece, slots: Integers) -> _Faces:
        faces, turns = self._faces(slots), piece.turns[slots]
        if not turns.any():
            return faces
        rotations = piece.rotations[turns].transpose(1, 2, 0)[..., None]
        return faces._replace(rotations=self._tensor(rotations))

    def _connect(self, piece: Piece, conditions: Mapping[str, Any], default: Any) -> None:
        # Curved faces and those that a rotation joins are kept apart, so the others pay nothing.
        kinds = (piece.turns[piece.inner] > 0) + 2 * np.isin(piece.inner, self._curved_slots)
        self._interiors = []
        for kind in np.unique(kinds):
            kept = kinds == kind
            opposite = self._nodes_of(piece.opposite[kept], piece.inner_twists[kept])
            faces = self._joined_faces(piece, piece.inner[kept])
            self._interiors.append((faces, self._tensor(opposite)))
        groups = [(slots, conditions.get(name, default)) for name, slots in piece.named.items()]
        alike: dict[object, list[Any]] = {}  # boundaries with one condition share their calls
        for slots, condition in [*groups, (piece.unnamed, default)]:
            kind = id(condition.state) if type(condition) is FarField else id(condition)
            key = condition if type(condition) in (Wall, Outlet) else kind
            alike.setdefault(key, [condition]).append(slots)
        self._boundaries = []
        for condition, *pieces in alike.values():
            slots = np.concatenate(pieces)
            for part in self._by_shape(slots):
                faces = self._faces(slots[part])
                points = faces.sampled(self.points.flatten(1)[:, faces.own])
                self._boundaries.append((faces, points, condition))

        # All neighbours' faces arrive in one buffer, so the graph is the same for any number.
        parts, self._halo = self._by_shape(piece.received) or [piece.received], None
        self._shared = [
            (self._joined_faces(piece, piece.received[part]), self._tensor(part)) for part in parts
        ]
        if self.world.size > 1:
            sent = self._nodes_of(piece.sent, piece.sent_twists)
            counts = (piece.counts * sent.shape[1]).tolist()
            self._halo = Halo(self._tensor(sent.ravel()), counts, counts, self.world.group)

    def _face_flux(self, inside: Tensor, outside: Tensor, faces: _Faces) -> Tensor:
        """At the faces' nodes, from the states that `faces.sampled` gives."""
        equation, normals = self.equation, faces.normals
        if faces.rotations is not None:
            outside = rotated(outside, faces.rotations)
        central = equation.flux(inside, normals) + equation.flux(outside, normals)
        flux = (central + equation.upwinding(inside, outside, normals)) * (0.5 * faces.scales)
        return flux if faces.from_samples is None else flux @ faces.from_samples

    def _divergence(self, samples: Tensor, metric: Tensor, stiffness: Tensor) -> Tensor:
        """Of the flux, in the weak form."""
        first, *others = (
            self.equation.flux(samples, direction) @ matrix
            for direction, matrix in zip(metric, stiffness, strict=True)
        )
        return sum(others, first)

    def _curved_rate(self, curved: _Curved, values: Tensor, inflow: Tensor) -> Tensor:
        """The rate of the curved elements, from their own values and what their faces let in.

        Their mass matrices are inverted in Chan, Hewett and Warburton's weight-adjusted form, which
        needs no matrix for each element. It conserves, since the Jacobian is of the same order as
        the solution.
        """
        samples = values @ curved.to_samples  # with a metric that varies, no flux is linear
        weighted = self._divergence(samples, curved.metric, curved.stiffness) + inflow
        return (weighted @ curved.to_samples * curved.inverse_jacobians) @ curved.from_samples

    def rate(self, values: Tensor, time: Tensor) -> Tensor:
        """The derivative of `values` in time: the function to compile."""
        nodes, halo, curved = values.flatten(1), self._halo, self._curved
        pending = None if halo is None else halo.start(nodes, 1)
        # Curved elements go along with the straight ones, since picking those out costs a copy.
        # Their metric is zero here, so they get only their faces' part.
        volume = None
        if curved is None or len(curved.elements) < values.shape[1]:
            samples = values if self._to_samples is None else values @ self._to_samples
            volume = self._divergence(samples, self._metric, self._stiffness)
        sides = self.mesh.dim + 1
        face_nodes = len(self._lift) // sides
        flux = values.new_zeros(len(values), values.shape[1] * sides, face_nodes)
        for faces, opposite in self._interiors:
            inside, outside = faces.sampled(nodes[:, faces.own]), faces.sampled(nodes[:, opposite])
            flux = flux.index_copy(1, faces.slots, self._face_flux(inside, outside, faces))
        for faces, points, condition in self._boundaries:
            inside = faces.sampled(nodes[:, faces.own])
            outside = condition.outside(self.equation, inside, faces.normals, points, time)
            flux = flux.index_copy(1, faces.slots, self._face_flux(inside, outside, faces))
        if halo is not None and pending is not None:
            received = halo.wait(pending, 1).unflatten(1, (halo.received // face_nodes, face_nodes))
            for faces, part in self._shared:
                outside = faces.sampled(received if len(self._shared) == 1 else received[:, part])
                inside = faces.sampled(nodes[:, faces.own])
                flux = flux.index_copy(1, faces.slots, self._face_flux(inside, outside, faces))
        flux = flux.reshape(*values.shape[:2], len(self._lift))
        if volume is None:
            assert curved is not None
            return self._curved_rate(curved, values, flux @ self._lift)
        rate = volume + flux @ self._lift
        if curved is None:
            return rate
        own = self._curved_rate(curved, values[:, curved.elements], rate[:, curved.elements])
        return rate.index_copy(1, curved.elements, own)

    def integral(self, values: Tensor) -> Tensor:
        """Over the whole mesh, of nodal values [..., elements, nodes]."""
        means = values @ self._tensor(self._reference.mass.sum(0))
        if (curved := self._curved) is not None:
            weights = curved.jacobians @ self._tensor(self._reference.mass)
            means[..., curved.elements] = (values[..., curved.elements, :] * weights).sum(-1)
        own = means @ self._volumes
        return own if self.world.size == 1 else self.world.sum(own)

    def norm(self, values: Tensor, function: Callable[[Tensor, Tensor], Tensor]) -> float:
        """The L2 norm over the whole mesh of `function(state, points)`, which is [fields, ...]."""
        element = self._reference
        to_points, weights = self._tensor(element.to_points), self._tensor(element.weights)
        total, size = 0.0, _POINTS_AT_ONCE // len(weights)
        for start in range(0, len(self.elements), size):
            run = slice(start, start + size)
            points = self.points[:, run] @ to_points
            measures = self._volumes[run, None] * weights
            if self._curves is not None:
                curves = self._curves.among(np.arange(start, start + size))
                at = self._tensor(curves.elements)
                points[:, at] = self._tensor(curves.positions(element.points).transpose(2, 0, 1))
                for part, jacobians, _ in curves.metrics(element.points):
                    measures[at[part]] *= self._tensor(jacobians)
            total += float((function(values[:, run] @ to_points, points).square() * measures).sum())
        return math.sqrt(self.world.sum(torch.tensor(total, dtype=torch.float64)))

    def error(self, values: Tensor, exact: Field, time: float) -> float:
        """The L2 norm, over all fields, of the distance from `exact`."""
        when = self.points.new_tensor(time)
        return self.norm(values, lambda own, points: own - evaluate(exact, points, when, len(own)))

    def force(self, values: Tensor, wall: str, ambient: float = 0.0) -> Tensor:
        """[dim]: the force of a gas on the wall of that name, which has `ambient` pressure behind.

        It is the momentum that the scheme's own flux takes from the gas, so the two balance.
        """
        mesh, element = self.mesh, self._reference
        if not isinstance(mesh, Mesh) or wall not in mesh.named:
            raise InputError(f"the mesh has no boundary {wall!r}")
        if wall not in self._named_faces:
            slots = np.flatnonzero(np.isin(slots_of(self.elements, mesh.dim), mesh.named[wall]))
            self._named_faces[wall] = [self._faces(slots[part]) for part in self._by_shape(slots)]
        total = values.new_zeros(mesh.dim)
        for faces in self._named_faces[wall]:
            inside = faces.sampled(values.flatten(1)[:, faces.own])
            flux = self._face_flux(inside, reflected(inside, faces.normals), faces)
            behind = ambient * faces.normals * faces.scales
            behind = behind if faces.from_samples is None else behind @ faces.from_samples
            weights = self._tensor((element.lift @ element.mass.sum(0))[: faces.own.shape[1]])
            volumes = self._volumes[faces.slots // (mesh.dim + 1)]
            total += (flux[1 : 1 + mesh.dim] - behind) @ weights @ volumes
        return self.world.sum(total)
