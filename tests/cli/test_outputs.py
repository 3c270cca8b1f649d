"""The one policy for what commands may replace."""

import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from meshfuse.bench.cases import Case
from meshfuse.cli.app import app
from meshfuse.outputs import OutputError, check_output, locked


def foreign(path):
    return "it is foreign"


@pytest.mark.parametrize("output", ["in", "link", "hard", "store", "store/new", "."])
def test_an_input_is_never_replaced(output, tmp_path):
    (tmp_path / "in").write_text("data")
    (tmp_path / "link").symlink_to("in")
    (tmp_path / "hard").hardlink_to(tmp_path / "in")
    (tmp_path / "store").mkdir()
    inputs = [tmp_path / "in", None, tmp_path / "absent", tmp_path / "store"]
    with pytest.raises(OutputError, match="the input"):
        check_output(tmp_path / output, foreign, inputs=inputs, overwrite=True, folder=True)


def test_only_data_of_another_origin_needs_overwrite(tmp_path):
    path = tmp_path / "out"
    check_output(path, foreign)
    path.touch()  # as `mktemp` leaves it
    check_output(path, foreign)
    path.write_text("data")
    check_output(path, lambda _: None)
    check_output(path, foreign, overwrite=True)
    with pytest.raises(OutputError, match=r"out': it is foreign; .* --overwrite"):
        check_output(path, foreign)


def test_a_pipe_is_not_replaced_by_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="a device or a pipe"):
        check_output(tmp_path / "pipe", foreign, overwrite=True)


def test_a_killed_run_releases_its_folder_and_the_next_clears_its_drafts(tmp_path):
    (tmp_path / ".notes.partial").write_text("the user's")
    code = """if True:
        import sys
        from meshfuse.files import drafted
        from meshfuse.outputs import locked
        with locked(sys.argv[1]) as folder, drafted(folder / "frame") as draft:
            draft.write_text("half")
            input("ready\\n")
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], **pipes) as process:
        assert process.stdout.readline() == b"ready\n"
        with pytest.raises(OutputError, match="another run"), locked(tmp_path):
            pass
        assert len(list(tmp_path.glob(".*.partial"))) == 2
        process.kill()
    with locked(tmp_path):
        assert [path.name for path in tmp_path.glob(".*.partial")] == [".notes.partial"]


@pytest.mark.parametrize(
    "content", ["notes", json.dumps({"version": 1, "machine": {}, "results": [{"suite": "x"}]})]
)
def test_bench_keeps_a_file_that_is_not_of_its_suites(content, tmp_path):
    (tmp_path / "r.json").write_text(content)
    runner = CliRunner(env={"COLUMNS": "400"})
    result = runner.invoke(app, ["bench", "--json", str(tmp_path / "r.json")])
    assert (result.exit_code, "--overwrite" in result.output) == (2, True)
    assert (tmp_path / "r.json").read_text() == content


def test_bench_keeps_a_fuller_result_from_a_run_of_some_cases(monkeypatch, tmp_path):
    def bench(*options):
        arguments = ["bench", "cpu", "--json", str(path), *options]
        return CliRunner(env={"COLUMNS": "400"}).invoke(app, arguments)

    path, cases = tmp_path / "r.json", [Case(name, print) for name in "ab"]
    monkeypatch.setattr("meshfuse.bench.processors.cpu", lambda: cases)
    monkeypatch.setattr("meshfuse.bench.suites.measure", lambda *_: ())
    results = [{"suite": "cpu", "case": case.name} for case in cases]
    path.write_text(json.dumps({"version": 1, "machine": {}, "results": results}))
    assert "cases that --case leaves out" in bench("--case", "a").output
    for options in ([], ["--case", "a", "--case", "b"], ["--case", "a", "--overwrite"]):
        assert bench(*options).exit_code == 0


def test_a_run_leaves_no_lock_file_even_if_it_fails(tmp_path):
    with pytest.raises(KeyError), locked(tmp_path):
        raise KeyError
    assert not any(tmp_path.iterdir())


def test_an_option_may_be_repeated_with_the_same_value():
    def bench(*options):
        return CliRunner(env={"COLUMNS": "400"}).invoke(app, ["bench", "cpu", "--list", *options])

    assert bench("--jobs", "2", "--jobs=2").exit_code == 0
    assert "it is given 2 times" in bench("--jobs", "2", "--jobs=3").output
