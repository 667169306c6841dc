import contextlib
import itertools
import os
import resource
import signal

import pytest
from hypothesis import HealthCheck, settings

for name in [name for name in os.environ if name.startswith("FARM_")]:
    del os.environ[name]
os.environ.update(
    SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1"
)
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["NUMBA_DISABLE_JIT"] = "1"  # Tianshou would compile its replay buffer in every process
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # and under nohup our daemons would inherit this one so
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("harness")
pytest_plugins = ["skips"]

import farm_client  # noqa: E402
from farm_client.core import fleet  # noqa: E402
from farm_client.farms import connection, waiting  # noqa: E402
from farm_client.protocol import limits  # noqa: E402
from harness import Box  # noqa: E402

# A client tries for an hour to give a lease back to a dead farm, whose port a later test may listen on.
waiting._GIVE_UP_SECONDS = 60
_session_farms = {}


@pytest.fixture(autouse=True)
def nothing_left_over():
    """No test finds an earlier one's leases or snapshots on a shared farm, or its memories of a port."""
    before = {box: box.holdings() for box in _session_farms.values()}
    yield
    for box in _session_farms.values():
        for name in box.holdings() - before.get(box, set()):
            box.call("release", id=name)
    connection._reached.clear()
    fleet._locations.clear()


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Or the archives of py_modules would go into the developer's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@contextlib.contextmanager
def farms(root):
    """Gives `serve`, and stops each farm that it has started, even if another's checks fail."""
    folders = (root / f"box{number}" for number in itertools.count())

    def assert_no_traceback(box):
        assert "Traceback" not in box.log

    def serve(*flags, folder=None, no_traceback=False, **options):
        """`no_traceback` checks the daemon's whole log at the end. The other options are `Box`'s."""
        box = Box(folder or next(folders), *flags, **options)
        if no_traceback:
            stack.callback(assert_no_traceback, box)
        stack.callback(box.stop)
        return box

    with contextlib.ExitStack() as stack:
        yield serve


@pytest.fixture
def serve(tmp_path):
    """Starts farms of the test's own: `serve("--workers", 1)`. The first runs in `tmp_path / "box0"`."""
    with farms(tmp_path) as serve:
        yield serve


@pytest.fixture(scope="module")
def serve_module(tmp_path_factory):
    """As `serve`, for a fixture that a module's tests share."""
    with farms(tmp_path_factory.mktemp("farms")) as serve:
        yield serve


@pytest.fixture(scope="session")
def serve_session(tmp_path_factory):
    """As `serve`, but all who ask with the same flags get the same farm."""

    def shared(*flags, **options):
        if (key := repr((flags, options))) not in _session_farms:
            _session_farms[key] = serve(*flags, **options)
        return _session_farms[key]

    with farms(tmp_path_factory.mktemp("farms")) as serve:
        yield shared
        _session_farms.clear()


@pytest.fixture(scope="session")
def shared_box(serve_session):
    """For tests that only use envs. It keeps its workers, since starting one takes half a second."""
    return serve_session("--allow-code", "--workers", 16)


@pytest.fixture(scope="session")
def address(shared_box):
    return shared_box.address


@pytest.fixture(scope="session")
def reusing_box(serve_session):
    """Like `shared_box`, but one process serves any number of tests' factories, which is far quicker.

    A second lease with the very same recipe gets the first one's env object.
    """
    return serve_session("--allow-code", "--reuse", "--workers", 16)


@pytest.fixture
def many_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, limits.CONNECTIONS + 500), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.fixture
def make_vec(shared_box, reusing_box):
    """Ids go to the farm that keeps no env, and factories to the one that keeps its processes."""
    with contextlib.ExitStack() as stack:

        def make(env, count=None, **kwargs):
            box = shared_box if isinstance(env, str) else reusing_box
            return stack.enter_context(farm_client.make_vec(env, count, box.address, **kwargs))

        yield make
