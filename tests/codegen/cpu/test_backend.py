"""LLVM's backend on several threads."""

import gc
import threading

import pytest

import relaxvm
from relaxvm import limits
from relaxvm.codegen.cpu.llvm import backend
from relaxvm.threads import on_all_cores
from tests.support import module_of


@pytest.fixture
def four_cores(monkeypatch):
    monkeypatch.setattr(limits, "usable_cores", lambda: 4)
    monkeypatch.setattr(limits, "has_address_limit", lambda: False)
    before = threading.enumerate()
    yield
    assert threading.enumerate() == before


def many_kernels():
    return module_of(lambda *xs: [x * x + 1 for x in xs], *(("float32", ["n", width]) for width in range(20, 28)))


def threads_used(count):
    jobs = on_all_cores(lambda _: str(threading.get_ident()).encode(), range(count))
    return {int(ident) for _, ident in jobs}


def test_the_code_is_the_same_on_any_number_of_cores(four_cores, no_reuse, monkeypatch):
    assert backend._unlocked_functions() is not None
    shared = relaxvm.compile(many_kernels()).program.kernels
    monkeypatch.setattr(limits, "usable_cores", lambda: 1)
    monkeypatch.setattr(backend, "_unlocked_functions", lambda: None)
    assert list(relaxvm.compile(many_kernels()).program.kernels.items()) == list(shared.items())


def test_jobs_run_side_by_side(four_cores):
    meeting = threading.Barrier(2, timeout=60)
    results = dict(on_all_cores(lambda job: bytes([job, meeting.wait() // 2]), range(2)))
    assert results == {0: b"\0\0", 1: b"\1\0"}


@pytest.mark.parametrize("obstacle", ["ulimit", "one core", "no threads"])
def test_the_caller_does_all_the_work_where_threads_are_not_to_be_had(obstacle, four_cores, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    changes = {
        "ulimit": (limits, "has_address_limit", lambda: True),
        "one core": (limits, "usable_cores", lambda: 1),
        "no threads": (threading.Thread, "start", refuse),
    }
    monkeypatch.setattr(*changes[obstacle])
    assert threads_used(200) == {threading.get_ident()}


def test_a_failure_on_a_helper_reaches_the_caller(four_cores):
    caller, has_failed = threading.current_thread(), threading.Event()

    def fail_on_a_helper(job):
        if threading.current_thread() is caller:
            has_failed.wait(60)
            return b""
        has_failed.set()
        raise MemoryError

    with pytest.raises(MemoryError):
        list(on_all_cores(fail_on_a_helper, range(5)))


def test_an_interrupt_leaves_nothing_behind(four_cores, no_reuse):
    def interrupt(what, done, total):
        if (done, total) == (5, 8):
            raise KeyboardInterrupt

    thresholds = gc.get_threshold()
    gc.set_threshold(700)
    try:
        with pytest.raises(KeyboardInterrupt):
            relaxvm.compile(many_kernels(), progress=interrupt)
        assert gc.get_threshold()[0] == 700
    finally:
        gc.set_threshold(*thresholds)
