import contextlib
import os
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

import farm_client  # noqa: E402
from harness import Box  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Or the archives of py_modules would go into the developer's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared_box(tmp_path_factory):
    """For tests that only use envs. It keeps its workers, since starting one takes half a second."""
    box = Box(tmp_path_factory.mktemp("shared"), "--allow-code", "--workers", 16)
    yield box
    box.stop()


@pytest.fixture(scope="session")
def address(shared_box):
    return shared_box.address


@pytest.fixture(scope="session")
def reusing_box(tmp_path_factory):
    """Like `shared_box`, but one process serves any number of tests' factories, which is far quicker.

    A second lease with the very same recipe gets the first one's env object.
    """
    box = Box(tmp_path_factory.mktemp("reusing"), "--allow-code", "--reuse", "--workers", 16)
    yield box
    box.stop()


@pytest.fixture
def serve(tmp_path):
    """Starts farms of the test's own: `serve("--workers", 1)`."""
    boxes = []

    def start(*flags, **options):
        boxes.append(Box(tmp_path / f"box{len(boxes)}", *flags, **options))
        return boxes[-1]

    yield start
    for box in boxes:
        box.stop()


@pytest.fixture
def make_vec(shared_box, reusing_box):
    """Ids go to the farm that keeps no env, and factories to the one that keeps its processes."""
    with contextlib.ExitStack() as stack:

        def make(env, count=None, **kwargs):
            box = shared_box if isinstance(env, str) else reusing_box
            return stack.enter_context(farm_client.make_vec(env, count, box.address, **kwargs))

        yield make
