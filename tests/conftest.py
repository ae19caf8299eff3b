import itertools
import os
from collections import defaultdict

import pytest

from relaxvm import Error
from relaxvm.vm import memory
from relaxvm.vm.cuda import driver
from relaxvm.vm.cuda import memory as gpu_memory
from tests import doubles, requirements, shortcuts
from tests.doubles.memory import fenced_bytes
from tests.support import ON_A_GPU

os.environ["RELAXVM_VERIFY"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # in the workers; its idle threads would spin on each other's cores
# Ray reads some settings as it is imported, which may be while the tests are collected.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # which on any system means loopback only
os.environ["RAY_DEFAULT_OBJECT_STORE_MEMORY_PROPORTION"] = "0.02"


def pytest_sessionstart():
    try:
        if ON_A_GPU:
            driver.gpu(0)
    except Error as error:
        pytest.exit(str(error), returncode=2)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    counts = defaultdict(itertools.count)
    for item in items:
        if item.get_closest_marker("sampled") and next(counts[item.path, item.originalname]) % 3 and not ON_A_GPU:
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    shortcuts.collect_garbage_rarely()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    is_marked = any(mark.name in ("optimized", "slow", "exported") for mark in item.iter_markers())
    shortcuts.takes_quick_backend = not is_marked


@pytest.fixture(scope="session", autouse=True)
def reuse_within_the_run(tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent  # which this run's workers share
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("RELAXVM_CACHE", str(folder / "cache"))
        shortcuts.reuse_object_code(monkeypatch, folder / "objects")
        shortcuts.verify_only_changed_graphs(monkeypatch)
        shortcuts.share_bytecode_between_children(monkeypatch, folder / "bytecode")
        yield


@pytest.fixture(scope="module")
def more_reuse():
    """For the tests of tools, which compile one model many times."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        shortcuts.reuse_llvm_modules(monkeypatch)
        yield


@pytest.fixture
def no_reuse(monkeypatch):
    """For a test that needs LLVM to compile the same kernel again."""
    shortcuts.stop_reusing_object_code(monkeypatch)


@pytest.fixture(autouse=True)
def hostile_memory(monkeypatch):
    """Every buffer starts as NaNs, and reading or writing past its end kills the process."""
    monkeypatch.setattr(memory, "aligned_bytes", fenced_bytes)
    monkeypatch.setattr(gpu_memory, "block_size_for", lambda size: size)


@pytest.fixture(scope="session")
def installed_double(tmp_path_factory):
    if ON_A_GPU:
        pytest.skip("it looks into the driver's double, and this run is on a GPU")
    requirements.cuda()
    requirements.compilers()
    return doubles.install(tmp_path_factory.mktemp("double"))


@pytest.fixture
def double(installed_double):
    """The driver's double, which must see no misuse during the test."""
    installed_double.reset()
    yield installed_double
    assert not installed_double.faults


@pytest.fixture(autouse=True)
def driver_for_gpu_tests(request, monkeypatch):
    if request.node.get_closest_marker("gpu") and not ON_A_GPU:
        request.getfixturevalue("double")
        if request.path.parent.name != "cuda":  # the tests in those folders assemble every template as users do
            shortcuts.stop_at_ptx(monkeypatch)
