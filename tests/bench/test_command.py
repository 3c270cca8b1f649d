"""`meshfuse bench`: choosing cases, and running them in their own processes."""

import json
import pickle
from functools import partial

import pytest
from support import run_python, toy_cases
from typer.testing import CliRunner

from meshfuse.bench import harness, suites
from meshfuse.bench.cases import COLD_COMPILE, WHOLE_MACHINE, Case, Needs, Summary
from meshfuse.bench.results import Result
from meshfuse.cli.app import app


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], env={"COLUMNS": "400"})


def offer(monkeypatch, *rows):
    """Make `rows` the cases of the suite `cpu`."""
    monkeypatch.setattr("meshfuse.bench.processors.cpu", lambda: rows)


def test_cases_wait_for_each_other_and_a_failure_loses_no_others(monkeypatch, tmp_path):
    def total(results):
        return Result({"total": "-"}, {"total": sum(r.figures["delay"] for r in results)}, None)

    monkeypatch.delenv("TORCHINDUCTOR_COMPILE_THREADS", raising=False)
    monkeypatch.setattr(harness, "cores", lambda: 10)
    offer(
        monkeypatch,
        Case("quick", partial(toy_cases.takes_a_turn, 0.25)),
        Case("slow", partial(toy_cases.takes_a_turn, 1)),
        Case("raises", toy_cases.raises),
        Case("dies", toy_cases.dies),
        Case("large", toy_cases.fits_only_alone),
        Case("absent", toy_cases.raises, Needs(modules=("no_such_module",))),
        Summary("both", ["quick", "slow"], total),
        Summary("never", ["quick", "raises"], total),
    )
    finished = bench("cpu", "--jobs", 5, "--json", tmp_path / "out.json")
    assert finished.exit_code == 1, finished.output
    document = json.loads((tmp_path / "out.json").read_text())
    assert (document["version"], "PyTorch" in document["machine"]) == (1, True)
    found = {entry["case"]: entry for entry in document["results"]}
    assert found.keys() == {"quick", "slow", "raises", "dies", "large", "absent", "both"}

    quick, slow = found["quick"], found["slow"]
    assert slow["ready"] < quick["began"] < quick["ended"] < slow["began"]
    assert (quick["accurate"], quick["threads"], found["both"]["total"]) == (True, "2", 1.25)
    assert 0.2 <= quick["harness"]["turn_seconds"] < quick["harness"]["seconds"]
    assert found["large"]["at_once"] == 1
    assert "no_such_module" in found["absent"]["skipped"]
    assert "status 3" in found["dies"]["failure"]
    for text in (found["raises"]["failure"], finished.output):
        assert "toy_cases.py" in text
        assert "KeyError: 'no such key'" in text


@pytest.mark.parametrize(("accurate", "status"), [(True, 0), (None, 0), (False, 1)])
def test_an_inaccurate_result_sets_the_status(accurate, status, monkeypatch):
    def run(cases, job, jobs):
        assert (job.options, job.wants_profile, jobs) == ({"max_autotune": True}, True, 3)
        yield 0, harness.Outcome(Result({"ms": "1.25"}, {}, accurate))

    monkeypatch.setattr(harness, "run", run)
    finished = bench("--case", "cpu/", "--max-autotune", "--profile", "--jobs", 3)
    assert (finished.exit_code, "WRONG" in finished.output) == (status, bool(status))
    assert "1.25" in finished.output


def test_only_cases_of_one_size_share_a_wave():
    slots = [COLD_COMPILE, 1, WHOLE_MACHINE, 1, COLD_COMPILE, COLD_COMPILE, WHOLE_MACHINE, 1]
    cases = [Case("", toy_cases.raises, slots=each) for each in slots]
    assert list(harness.waves(cases, 8)) == [[1, 3, 7], [0, 4], [5], [2], [6]]
    assert list(harness.waves(cases, 2)) == [[1, 3], [7], [0], [4], [5], [2], [6]]


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        (["--case", "float32, t", "--case", "hub"], ["layers/hub node", "cpu/float32, training"]),
        (["layers", "--case", "*mesh"], ["layers/small mesh", "layers/medium mesh"]),
        (["--case", "processor/*graphs"], ["processor/width 128, CUDA graphs"]),
    ],
)
def test_patterns_choose_cases(arguments, names):
    lines = bench("--list", *arguments).output.splitlines()
    assert [line for line in lines if not line.startswith("Skipping")] == names


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["gpus"], "unknown suite 'gpus'"),
        (["cpu", "--json", "absent/x.json"], "absent/x.json"),
        (["cpu", "--case", "float32", "--case", "hub"], "no case matches 'hub'"),
        (["cpu", "--case", "hub"], "the suite 'layers' has one, but"),
        (["--case", "cpu"], "write `meshfuse bench cpu`"),
        (["cpu", "--case", "no such case"], "--list names the cases"),
        (["cpu", "--jobs", "0"], "--jobs"),
    ],
)
def test_bad_arguments_are_refused_before_measuring(arguments, named):
    finished = bench(*arguments)
    assert (finished.exit_code, named in finished.output) == (2, True)


@pytest.mark.parametrize("name", suites.SUITES)
def test_a_suites_cases_have_distinct_names_and_can_be_sent_to_a_process(name):
    if reason := suites.SUITES[name].needs.why_not_installed():
        pytest.skip(reason)
    rows = suites.SUITES[name].rows()
    cases = [row for row in rows if isinstance(row, Case)]
    names = [case.name for case in pickle.loads(pickle.dumps(cases))]
    assert len({row.name for row in rows}) == len(rows) > 0
    assert all({*row.cases} <= {*names} for row in rows if isinstance(row, Summary))


def test_the_command_starts_without_the_applications_extras():
    absent = "meshio", "modepy", "netCDF4", "pint", "pymetis", "xarray", "zarr"
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({absent}));"
        "from meshfuse.cli.app import app; app(['bench', '--list'])"
    )
    finished = run_python("-c", program)
    assert finished.returncode == 0, finished.stderr
    assert "dg/26 neighbours" in finished.stdout
    assert "Skipping 'graphcast'" in finished.stderr
