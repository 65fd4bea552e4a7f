import os
import signal

import hypothesis
import pytest

os.environ.pop("TLPOOL_TEST_RUN", None)  # each parallel test process has a mark of its own
os.environ.pop("TLPOOL_LOG", None)  # a developer's would add to the output that tests compare
os.environ.pop("TLPOOL_LOG", None)  # tests compare what is printed

from tests.support import loopback, processes, s3  # noqa: F401  (loopback sets Ray's environment first)
from tlpool import Pool
from tlpool.core import gpus
from tlpool.server import running

# A run in the background, or under nohup, ignores these, and so would the programs that tests interrupt.
for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


# Longest first, and the quick files last, so that parallel test processes end together.
LONGEST = """conformance same_machine_code cluster faults sweeps docs tutorial serving environment forms
    misses campaign rehearse targets command commands unknown_release"""


def pytest_collection_modifyitems(items):
    rank = {f"test_{name}": place for place, name in enumerate(LONGEST.split())}
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (item.path not in slow, rank.get(item.path.stem, len(rank))))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpus.local_card():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["TILELANG_CACHE_DIR"] = str(tmp_path_factory.mktemp("default-cache"))
    os.environ["TLPOOL_SERVER_DIR"] = str(tmp_path_factory.mktemp("no-server"))  # not the developer's own
    for name in os.environ.keys() - s3.without_credentials(os.environ).keys():
        del os.environ[name]


@pytest.fixture(autouse=True)
def no_process_is_left(request):
    yield
    if request.node.get_closest_marker("slow") and not {"shared_pool", "server"} & {*request.fixturenames}:
        processes.assert_none_left()


@pytest.fixture(scope="class")
def shared_pool(tmp_path_factory):
    """One core for the tests of a class. What they leave is looked for after the last."""
    with Pool("cpu", tmp_path_factory.mktemp("cache"), workers=1) as pool:
        yield pool
        pool.close(cancel=True)
    processes.assert_none_left()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A folder for the servers of a file's tests, which are stopped after the last."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TLPOOL_SERVER_DIR", str(folder := tmp_path_factory.mktemp("server")))
        patch.setenv("TLPOOL_SERVER_IDLE_SECONDS", "120")  # in case this run is killed
        yield folder
        for each in running.servers():
            each.stop()
    processes.assert_none_left()


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"
