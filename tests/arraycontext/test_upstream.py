"""With grudge and MIRGE-Com themselves. docs/arraycontext.md says what to install."""

import importlib.util
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

for name in ("grudge", "mirgecom"):
    pytest.importorskip(name, reason=f"needs the current sources of {name}")

import arraycontext
import operators
from grudge import op
from grudge.array_context import MPIBasedArrayContext, NumpyArrayContext
from grudge.dof_desc import BoundaryDomainTag, as_dofdesc
from grudge.dt_utils import characteristic_lengthscales
from grudge.trace_pair import TracePair
from mirgecom import boundary
from mirgecom.navierstokes import ns_operator
from support import run_python
from support.arraycontext.messages import three_ranks
from support.distributed.ranks import on_ranks

from meshfuse.arraycontext import TorchArrayContext
from meshfuse.arraycontext.program import compile_trace

EXAMPLES = Path(operators.__file__).parent
# Inductor takes minutes for each of the larger graphs on a CPU.
QUICK = [] if os.environ.get("MESHFUSE_INDUCTOR") else ["--quick"]
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def launch(ranks, script, *arguments, cwd=None):
    pytest.importorskip("mpi4py")
    command = [
        "mpiexec",
        "-n",
        ranks,
        sys.executable,
        "-m",
        "mpi4py",
        EXAMPLES / script,
        *arguments,
    ]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def actx():
    return operators.uncompiled_context()()


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_the_operators_match_numpy(ranks):
    output = launch(ranks, "operators.py", "--mpi", *QUICK, *operators.CASES)
    assert output.count(f" on {ranks} x ") == len(operators.CASES)


def test_the_graph_does_not_grow_with_the_neighbours():
    outputs = [launch(n, "measure.py", "growth", "navier-stokes", "--quick") for n in (2, 8)]
    assert "7 neighbours" in outputs[1]
    one, seven = (int(re.search(r"(\d+) after", output)[1]) for output in outputs)
    assert (seven - one) / 6 <= 50


@pytest.mark.parametrize("backend", ["stock", "meshfuse"])
def test_both_sides_of_the_timing_run(backend):
    small = "speed", "wave", "--cells=2", "--order=1"
    finished = run_python(EXAMPLES / "measure.py", *small, f"--backend={backend}")
    assert finished.returncode == 0, finished.stderr
    assert float(re.search(r"error (\S+)", finished.stdout)[1]) <= operators.TOLERANCE


def test_inductor_keeps_every_collective_in_its_place(tmp_path):
    on_ranks(3, three_ranks, tmp_path / "store", compile_trace)


def test_combozzle_matches_numpy(tmp_path):
    for name in ("cantera", "pyrometheus", "logpyle"):
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"needs {name}")
    launch(1, "combozzle.py", "numpy", "numpy.npz", cwd=tmp_path)
    for mode in ("eager", "quick" if QUICK else "compiled"):
        output = launch(1, "combozzle.py", mode, "ours.npz", "--against=numpy.npz", cwd=tmp_path)
        assert f"combozzle, {mode}: state" in output


def test_arraycontexts_own_suite(tmp_path):
    suite = Path(arraycontext.__file__).parents[1] / "test" / "test_arraycontext.py"
    if not suite.exists():
        pytest.skip("needs a checkout of arraycontext")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "support.arraycontext.upstream_suite",
        "-rf",
        str(suite),
    ]
    path = os.pathsep.join(sys.path)
    output = subprocess.run(
        command, capture_output=True, text=True, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}
    ).stdout
    assert re.findall(r"FAILED .*::(\w+)", output) == ["test_tagging"], output


def test_a_function_is_traced_once_for_each_structure(actx):
    state = operators.grudge_euler(actx, operators.discretise(actx, operators.box(1), 1))[1]
    calls = []

    @actx.compile
    def scale(t, state, *, by="t"):
        calls.append(by)
        inner = actx.compile(lambda x: 2 * x)
        return {"state": inner(state) * (t if by == "t" else 1), "rest": (by, None, 3)}

    for t, by in ((0.5, "t"), (0.25, "t"), (0.25, "one")):
        result = scale(t, state, by=by)
        factor = 2 * t if by == "t" else 2
        assert actx.np.array_equal(result["state"], factor * state)
        assert result["rest"] == (by, None, 3)
    assert calls == ["t", "one"]
    with pytest.raises(TypeError, match=r"actx\.from_numpy"):
        scale(np.ones(3), replace(state))


def test_a_containers_other_fields_are_settings(actx):
    x = actx.from_numpy(np.ones(2))
    side = actx.compile(lambda pair: pair.dd)
    for name in ("inlet", "outlet"):
        dd = as_dofdesc(BoundaryDomainTag(name))
        assert side(TracePair(dd, interior=x, exterior=x)) == dd


def test_a_setting_that_keeps_changing_is_named(actx):
    echo = actx.compile(lambda name: name)
    with pytest.warns(UserWarning, match="yet again"):
        assert [echo(str(at)) for at in range(20)][-1] == "19"


def test_a_slip_wall_along_the_axes_is_finite(actx):
    """Some of this box's normals have a z component of exactly zero, where NumPy has 1e-32."""

    def rhs(actx):
        dcoll = operators.discretise(actx, operators.box(2), 3)
        wall = boundary.AdiabaticSlipBoundary()
        function, state = operators.mirgecom(ns_operator, operators.VISCOUS, wall, actx, dcoll)
        return actx.to_numpy(arraycontext.flatten(actx.compile(function)(0.0, state), actx))

    np.testing.assert_allclose(rhs(actx), rhs(NumpyArrayContext()), atol=1e-11, equal_nan=False)


def test_set_up_may_call_loopy(actx):
    weights = operators.discretise(actx, operators.box(1), 2).discr_from_dd("vol").quad_weights()
    np.testing.assert_allclose(actx.to_numpy(weights)[0].sum(1), [4 / 3] * 6)


def test_reductions_and_time_steps_compile(actx):
    def estimate(actx, compiled):
        dcoll = operators.discretise(actx, operators.box(2), 2)

        def function(u):
            largest = op.elementwise_max(dcoll, u) * characteristic_lengthscales(actx, dcoll)
            return op.nodal_min(dcoll, "vol", largest) + op.integral(dcoll, "vol", u)

        return actx.to_numpy(compiled(function)(1 + actx.thaw(dcoll.nodes())[0]))

    expected = estimate(NumpyArrayContext(), lambda function: function)
    np.testing.assert_allclose(estimate(actx, actx.compile), expected, rtol=1e-13)


def test_only_a_context_with_a_communicator_is_distributed():
    assert not isinstance(TorchArrayContext(), MPIBasedArrayContext)
    with pytest.raises(TypeError, match="mpi4py communicator"):
        TorchArrayContext("cpu")
