import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.distributed import programs
from support.distributed.ranks import Job, free_port, on_ranks

from meshfuse.distributed import LaunchError
from meshfuse.distributed.launchers import detect


def variables(prefix="", **values):
    return {prefix + name.upper(): str(value) for name, value in values.items()}


SLURM = variables("SLURM_", procid=0, ntasks=64, localid=0, job_id=77, nodelist="all[1-9]")
STEP = SLURM | variables("SLURM_", procid=5, localid=1)
STEP |= variables("SLURM_STEP_", num_tasks=8, id=0, nodelist="a-[007-009,012],b1")
SHELL = SLURM | variables("SLURM_STEP_", num_tasks=1, id=0, nodelist="all1")
LSF = variables("LSB_", jobid=9, mcpu_hosts="batch3 1 h01 42 h02 42")
HYDRA = variables("PMI_", rank=3, size=4) | variables("MPI_", localrankid=1, localnranks=2)
PALS = variables("PALS_", rankid=5, local_rankid=1, local_size=8, apid="9f3c")
CRAY = PALS | variables("PMI_", rank=5, size=8, local_rank=1, local_size=8)
FLUX = variables("FLUX_", task_rank=5, job_size=8, task_local_id=1, job_nnodes=1, job_id="ƒ3ETx")
FLUX |= variables("PMI_", rank=5, size=8)
JSRUN = variables("JSM_NAMESPACE_", rank=0, size=1, local_rank=0, local_size=1)


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (STEP, ("Slurm", 5, 8, 1, "a-007")),
        (STEP | variables("PMI_", rank=5, size=8), ("Slurm", 5, 8, 1, "a-007")),
        (STEP | variables("SLURM_STEP_", tasks_per_node=8), ("Slurm", 5, 8, 1, "127.0.0.1")),
        (STEP | HYDRA, ("MPICH", 3, 4, 1, "all1")),
        (
            STEP | variables(rank=2, world_size=16, local_rank=2, master_addr="head"),
            ("torchrun", 2, 16, 2, "head"),
        ),
        (
            LSF | variables("JSM_NAMESPACE_", rank=7, size=12, local_rank=1, local_size=6),
            ("jsrun", 7, 12, 1, "h01"),
        ),
        (
            variables("OMPI_COMM_WORLD_", rank=1, size=2, local_rank=1, local_size=2),
            ("Open MPI", 1, 2, 1, "127.0.0.1"),
        ),
        (
            variables("MV2_COMM_WORLD_", rank=1, size=2, local_rank=1, local_size=2),
            ("MVAPICH", 1, 2, 1, "127.0.0.1"),
        ),
        (CRAY, ("Cray PALS", 5, 8, 1, "127.0.0.1")),
        (SHELL | CRAY, ("Cray PALS", 5, 8, 1, "127.0.0.1")),
        (PALS | variables(pmix_rank=5, world_size=8), ("Cray PALS", 5, 8, 1, "127.0.0.1")),
        (STEP | CRAY | variables(pmi_local_size=4), ("Slurm", 5, 8, 1, "a-007")),
        (STEP | CRAY | variables(world_size=16), ("Slurm", 5, 8, 1, "a-007")),
        (FLUX, ("Flux", 5, 8, 1, "127.0.0.1")),
        (JSRUN | CRAY | FLUX, ("Flux", 5, 8, 1, "127.0.0.1")),
        (
            FLUX | variables("FLUX_", task_rank=0, job_size=1) | HYDRA | variables(master_addr="h"),
            ("MPICH", 3, 4, 1, "h"),
        ),
    ],
)
def test_each_launchers_variables(environment, expected):
    assert detect(environment)[:5] == expected


def test_a_batch_script_is_no_rank_and_each_step_has_its_own_port():
    assert detect(SLURM) is None
    assert detect(STEP).port == detect(STEP | {"SLURM_PROCID": "0"}).port
    assert detect(STEP).port != detect(STEP | {"SLURM_STEP_ID": "1"}).port


@pytest.mark.parametrize(("environment", "job"), [(CRAY, "PALS_APID"), (FLUX, "FLUX_JOB_ID")])
def test_each_launch_has_its_own_port(environment, job):
    assert detect(environment).port != detect(environment | {job: "another"}).port


def test_pbs_names_the_first_host(tmp_path):
    environment = CRAY | variables(pmi_local_size=4, pbs_nodefile=tmp_path / "nodes")
    with pytest.raises(LaunchError, match="set MASTER_ADDR"):
        detect(environment)
    (tmp_path / "nodes").write_text("x3001\nx3002\n")
    assert detect(environment).host == "x3001"


def test_flux_is_asked_for_the_first_host(tmp_path):
    environment = FLUX | variables(flux_job_nnodes=2, path=tmp_path)
    with pytest.raises(LaunchError, match=r"Flux has started 8 ranks .* set MASTER_ADDR"):
        detect(environment)
    flux = tmp_path / "flux"
    flux.write_text('#!/bin/sh\n[ "$*" = "hostlist --nth=0 local" ] && echo node7')
    flux.chmod(0o755)
    assert detect(environment).host == "node7"


@pytest.mark.parametrize("rank", ["0", "3"])
@pytest.mark.parametrize(
    "name",
    (
        "RANK PMI_RANK PMIX_RANK PMI_ID PALS_RANKID ALPS_APP_PE FLUX_TASK_RANK MPIRUN_RANK "
        "OMPI_COMM_WORLD_RANK MV2_COMM_WORLD_RANK JSM_NAMESPACE_RANK"
    ).split(),
)
def test_a_rank_without_its_other_variables_is_refused(name, rank):
    for around in ({}, SLURM):
        with pytest.raises(LaunchError, match=f"{name}={rank} says .* RANK=0 WORLD_SIZE=1"):
            detect(around | {name: rank})
    assert detect({name: rank} | variables(rank=0, world_size=1)).size == 1


@pytest.mark.parametrize(
    "environment",
    [
        SHELL | variables(pmix_rank=0),
        SHELL | variables("PMI_", rank=0, size=1, local_rank=0) | variables(pals_rankid=0),
        variables("PMI_", rank=0, size=1),
        variables("FLUX_", task_rank=0, job_size=1, task_local_id=0) | variables(mpirun_rank=0),
    ],
)
def test_a_single_task_runs_alone(environment):
    assert detect(environment) is None


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        (HYDRA, "set MASTER_ADDR"),
        (PALS, "set WORLD_SIZE to the number of ranks"),
        (SHELL | variables(pmix_rank=2), "PMIX_RANK=2 says"),
        (SHELL | variables("PMI_", rank=0, size=4), "PMI_RANK=0 says"),
        (SLURM | variables(slurm_procid=2), "SLURM_PROCID=2 says"),
        (variables(rank=2, world_size=2), "RANK must be a whole number from 0 to 1, got '2'"),
        (STEP | variables(master_port="http"), "MASTER_PORT must be"),
    ],
)
def test_variables_that_do_not_fit(environment, message):
    with pytest.raises(LaunchError, match=message):
        detect(environment)


@pytest.mark.parametrize("launcher", ["torchrun", "mpiexec"])
def test_real_launchers(launcher, tmp_path, plain_cpu):
    if launcher == "torchrun":
        place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        start = [sys.executable, "-m", "torch.distributed.run", *place, "--nproc-per-node=2"]
    elif program := shutil.which(launcher, path=Path(sys.executable).parent):
        start = [program, "-n", "2", "sh", "-c", '"$@"; exit $?', "wrapper", sys.executable]
    else:
        pytest.skip("needs the package mpich")
    flags = "-m meshfuse dg run --case wave --box 4 --order 2 --steps 2 --no-compile --summary"
    ran = subprocess.run([*start, *flags.split(), tmp_path / "s"], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.count("32 elements") == 1
    assert json.loads((tmp_path / "s").read_text())["volume"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("rank", "how", "cause"),
    [
        (1, "bug", "rank 1 on .*ZeroDivisionError"),
        (1, "kill", "rank 1 on .*killed"),
        (0, "kill", "rank 0 on .*killed"),
        (1, "hang", "rank [03] on .*Timed out waiting 3000ms"),
    ],
)
def test_a_fault_ends_every_rank_and_is_named_once(rank, how, cause):
    patience = {"MESHFUSE_TIMEOUT": "3"} if how == "hang" else {}
    job, began = Job(4, programs.failing, rank, how, **patience), time.monotonic()
    statuses, output = job.finish(60)
    assert all(statuses), (statuses, output)
    assert time.monotonic() - began < 25
    assert re.search(cause, output, re.DOTALL), output
    assert output.count("Error: rank") == 1


@pytest.mark.parametrize("how", ["hung", "frozen"])
def test_a_rank_that_is_done_does_not_wait_for_ever(how):
    job = Job(2, programs.failing_late, how, MESHFUSE_TIMEOUT="3")
    job.ranks[1].join(30)
    statuses, output = job.finish(0)
    assert statuses[1] == 1
    assert "has waited 3 s for the other ranks" in output
    assert ("rank 0 does not answer" in output) == (how == "frozen")


def test_a_rank_that_never_comes_is_reported():
    statuses, output = Job(
        1, programs.failing, 0, "bug", WORLD_SIZE="2", MESHFUSE_TIMEOUT="1"
    ).finish()
    assert statuses == [1]
    assert "the 2 ranks of torchrun did not meet at 127.0.0.1" in output


@pytest.mark.parametrize(
    "names",
    [
        ("PMI_RANK", "PMI_LOCAL_RANK", "PMI_SIZE", "PMI_LOCAL_SIZE"),
        ("FLUX_TASK_RANK", "FLUX_TASK_LOCAL_ID", "FLUX_JOB_SIZE"),
    ],
    ids=["Cray PALS", "Flux"],
)
def test_ranks_meet_by_a_launchers_variables(names):
    on_ranks(2, programs.under_launcher, names[:2], names[2:], FLUX_JOB_NNODES="1")


def test_the_store_waits_as_long_as_a_collective_once_the_ranks_have_met():
    on_ranks(2, programs.checking_the_store)


def test_each_rank_has_its_own_cache_and_can_start_again(tmp_path):
    on_ranks(2, programs.starting_twice, tmp_path, TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
