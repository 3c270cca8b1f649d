from meshfuse.bench.scheduler import Permit, Scheduler


def asking(scheduler, permit, *numbers):
    for number in numbers:
        scheduler.ask(number, permit)
    return scheduler.grant()


def test_turns_begin_when_everyone_waits_and_go_one_at_a_time():
    scheduler = Scheduler(3, steps_at_once=2)
    assert asking(scheduler, Permit.TURN, 2, 0) == []
    assert asking(scheduler, Permit.TURN, 1) == [0]
    assert asking(scheduler, Permit.AUTOTUNING, 0) == [0]
    assert scheduler.grant() == []
    scheduler.finish(0)
    assert scheduler.grant() == [1]


def test_a_process_that_ends_frees_its_permits_and_is_not_awaited():
    scheduler = Scheduler(2, steps_at_once=1)
    assert asking(scheduler, Permit.STEP, 0, 1) == [0]
    scheduler.finish(0)
    assert scheduler.grant() == [1]
    scheduler.release(1, Permit.STEP)
    assert asking(scheduler, Permit.TURN, 1) == [1]


def test_a_few_steps_run_at_once_and_one_tunes():
    scheduler = Scheduler(3, steps_at_once=2)
    assert asking(scheduler, Permit.STEP, 0, 1, 2) == [0, 1]
    assert asking(scheduler, Permit.AUTOTUNING, 1, 0) == [1]
    scheduler.release(1, Permit.AUTOTUNING)
    scheduler.release(1, Permit.STEP)
    assert sorted(scheduler.grant()) == [0, 2]


def test_a_large_step_runs_alone_and_is_not_overtaken():
    scheduler = Scheduler(3, steps_at_once=3)
    assert asking(scheduler, Permit.STEP, 0) == [0]
    assert asking(scheduler, Permit.LARGE_STEP, 1) == []
    assert asking(scheduler, Permit.STEP, 2) == []
    scheduler.release(0, Permit.STEP)
    assert scheduler.grant() == [1]
    scheduler.release(1, Permit.LARGE_STEP)
    assert scheduler.grant() == [2]
