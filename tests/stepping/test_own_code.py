"""Edit, run: `py_modules` sends the user's package, and each lease keeps its version."""

import base64
import functools
import hashlib
import importlib
import io
import os
import pickle
import subprocess
import sys
import zipfile

import psutil
import pytest

import farm_client
from farm.daemon.tokens.uploads import Uploads
from farm_client.building import py_modules
from farm_client.protocol import limits
from harness import clean_environment, wait_until

slow = pytest.mark.slow

ENV = """\
import pathlib, gymnasium, sims
from . import tuning

class Mine(sims.Walk):
    def step(self, action):
        if action == 9:
            raise ValueError("nine")
        observation, _, *rest = super().step(action)
        return observation, tuning.REWARD, *rest

    def level(self):
        return (pathlib.Path(__file__).parent / "levels" / "één.txt").read_text()

class Doubled(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 2 * reward

def build():
    return Mine()
"""


class Package:
    def __init__(self, folder):
        self.path = folder / "my project" / "mine"
        self.write(
            "__init__.py", "import gymnasium\nfrom .env import Mine\ngymnasium.register('Mine-v0', Mine)\n"
        )
        self.write("env.py", ENV)
        self.write("levels/één.txt", "a maze")
        self.edit(1)

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(text)

    def edit(self, reward):
        self.write("tuning.py", f"REWARD = {reward}\n")

    def make(self, address, env="mine:Mine-v0", **kwargs):
        return farm_client.make(env, address, py_modules=[self.path], **kwargs)


@pytest.fixture
def mine(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    yield Package(tmp_path)
    for name in [name for name in sys.modules if name.partition(".")[0] == "mine"]:
        del sys.modules[name]


def reward(env):
    env.reset(seed=0)
    return env.step(0)[1]


def uploads(box):
    return box.log.count(" uploaded ")


def test_an_edit_shows_in_the_next_make_and_two_versions_share_a_farm(address, mine):
    with mine.make(address) as first:
        mine.edit(2)
        with mine.make(address) as second:
            assert (reward(first), reward(second), second.call("level")) == (1, 2, "a maze")
            with pytest.raises(ValueError, match="another version of py_modules"):
                second.restore(first.snapshot())
    with pytest.raises(farm_client.UnknownEnv, match=r"No module named 'mine'.*py_modules.*install"):
        farm_client.make("mine:Mine-v0", address)


@slow
def test_classes_factories_wrappers_single_files_and_modules_all_work(address, mine, monkeypatch, tmp_path):
    (tmp_path / "single.py").write_text("import sims\nclass One(sims.Walk): pass\n")
    for folder in (mine.path.parent, tmp_path):
        monkeypatch.syspath_prepend(folder)
    monkeypatch.chdir(mine.path.parent)
    module, single = importlib.import_module("mine.env"), importlib.import_module("single")
    for env in (module.Mine, module.build):
        for wrapper in (module.Doubled, "mine.env:Doubled"):
            with farm_client.make(env, address, wrappers=[wrapper], py_modules="./mine/") as remote:
                assert reward(remote) == 2
    with farm_client.make(
        single.One, address, py_modules=[sys.modules["mine"], tmp_path / "single.py"]
    ) as remote:
        assert remote.apply(lambda env: importlib.import_module("mine.tuning").REWARD) == 1
    with mine.make(address) as remote, remote.spec.make() as again:
        assert reward(again) == 1
    with pytest.raises(ModuleNotFoundError, match=r"'mine'.*py_modules"):
        farm_client.make(module.build, address)


@slow
def test_the_adapters_send_code_too(address, mine):
    pytest.importorskip("stable_baselines3"), pytest.importorskip("pettingzoo")
    mine.write("game.py", "from pettingzoo.classic.rps_v2 import env, parallel_env\nprint('a game')")
    with farm_client.sb3.make_vec_env("mine:Mine-v0", 2, address, py_modules=[mine.path]) as envs:
        envs.reset()
        assert envs.step([0, 0])[1].tolist() == [1, 1]
        assert envs.apply(lambda env, n: print("hello") or n, each=[5], indices=1) == [5]
        assert "[env 1] hello" in envs.logs()
    with farm_client.pettingzoo.aec_env("mine.game", address, py_modules=[mine.path]) as game:
        assert game.apply(lambda game: game.possible_agents) == game.possible_agents
        assert "a game" in game.logs()


@slow
def test_replay_recycling_snapshots_and_failover_run_the_same_code(serve, mine):
    boxes = [serve("--allow-code", "--recycle-resets", 2) for _ in range(2)]
    with (
        pytest.warns(UserWarning, match="moved to a new worker"),
        mine.make([box.address for box in boxes], on_crash="replay") as env,
    ):
        mine.edit(2)
        subprocess.run(["rm", "-rf", os.environ["XDG_CACHE_HOME"]], check=True)
        first, second = sorted(boxes, key=lambda box: not box.held())
        first.kill_worker(env)
        assert [reward(env) for _ in range(4)] == [1] * 4
        with farm_client.resume(pickle.loads(pickle.dumps(env.snapshot())), first.address) as resumed:
            assert [reward(resumed) for _ in range(4)] == [1] * 4
        assert (uploads(first), uploads(second)) == (1, 0)
        first.kill()
        first.kill_processes("")
        wait_until(lambda: not first.processes())
        assert env.step(0)[1] == 1 and second.held() and uploads(second) == 1


@slow
def test_each_farm_gets_an_upload_once_whichever_process_asks(serve, mine):
    box = serve("--allow-code")
    (mine.path / "big.bin").write_bytes(os.urandom(9 << 20))
    with farm_client.make_vec("mine:Mine-v0", 4, box.address, py_modules=[mine.path]) as envs:
        assert (
            envs.apply(lambda env: os.path.getsize(sys.modules["mine"].__path__[0] + "/big.bin"))
            == (9 << 20,) * 4
        )
    os.utime(mine.path / "env.py")
    script = (
        "import farm_client as f, sys; f.make('mine:Mine-v0', sys.argv[1], py_modules=sys.argv[2:]).close()"
    )
    subprocess.run(
        [sys.executable, "-c", script, box.address, mine.path], env=clean_environment(), check=True
    )
    assert uploads(box) == 1


@slow
def test_the_upload_hides_the_boxs_own_version_but_only_from_its_lease(serve, mine, tmp_path):
    Package(tmp_path / "on the box").edit(7)
    path = clean_environment()["PYTHONPATH"] + os.pathsep + str(tmp_path / "on the box" / "my project")
    box = serve(
        "--allow-code", "--import", "mine", "--reuse", "--workers", 1, environment={"PYTHONPATH": path}
    )
    for sent, expected in [(False, 7), (True, 1), (True, 1), (False, 7)]:
        with farm_client.make("Mine-v0", box.address, py_modules=[mine.path] * sent) as env:
            assert reward(env) == expected
    assert not box.status()["crashes"]


@slow
def test_it_needs_allow_code(serve, mine):
    box = serve()
    with pytest.raises(farm_client.NotAllowed, match=r"py_modules.*--allow-code"):
        mine.make(box.address)
    with pytest.raises(farm_client.NotAllowed):
        box.call("upload", digest="0" * 64, size=1, key="k", offset=0, data="")
    assert not (box.state / "uploads").exists()


def test_tracebacks_show_the_users_own_files_and_lines(address, mine):
    with mine.make(address) as env, pytest.raises(ValueError, match="nine") as caught:
        env.reset(), env.step(9)
    assert (
        f'File "{mine.path / "env.py"}", line 7, in step\n    raise ValueError("nine")'
        in caught.value.remote_traceback
    )


def names_in(*paths):
    archive = py_modules.pack(py_modules.paths(paths))
    return zipfile.ZipFile(archive._file).namelist()


def test_what_is_no_part_of_the_code_is_left_out(mine):
    expected = names_in(mine.path)
    for name in (
        ".git/HEAD",
        "__pycache__/env.pyc",
        "any name/pyvenv.cfg",
        "any name/lib/x.py",
        "c/CACHEDIR.TAG",
    ):
        mine.write(name, "")
    (mine.path / ".#env.py").symlink_to("someone@host.123")
    (mine.path / "levels" / "loop").symlink_to("..")
    os.mkfifo(mine.path / "pipe")
    assert names_in(mine.path) == expected and "mine/levels/één.txt" in expected
    (mine.path / "alias.py").symlink_to("env.py")
    assert "mine/alias.py" in names_in(mine.path)


def test_an_edit_that_keeps_the_size_and_the_time_is_seen(mine):
    digests = set()
    for value in range(10):
        mine.edit(value)
        os.utime(mine.path / "tuning.py", (0, 0))
        digests.add(py_modules.pack([str(mine.path)]).digest)
    assert len(digests) == 10


def test_bad_paths_are_named(mine, tmp_path):
    (tmp_path / "empty").mkdir()
    for paths, message in [
        ([tmp_path / "missing"], "missing' is neither"),
        ([mine.path.parent], "the package's own folder"),
        ([mine.path, Package(tmp_path / "other").path], "two modules named 'mine'"),
        ([tmp_path / "empty"], "holds no file"),
        ([3], "not a int"),
    ]:
        with pytest.raises(ValueError, match=message):
            names_in(*paths)
    (mine.path / "secrets").symlink_to(tmp_path / "other")
    with pytest.raises(ValueError, match=r"secrets' is a link.*outside its package"):
        names_in(mine.path)


def test_too_much_is_refused_with_the_largest_files(mine):
    with open(mine.path / "replay.buffer", "wb") as file:
        file.truncate(limits.UPLOAD_BYTES)
    with pytest.raises(farm_client.LimitExceeded, match=r"largest files:\n +536,870,912 .*replay.buffer"):
        names_in(mine.path)


def archive_of(*names, size=1):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name in names:
            archive.writestr(zipfile.ZipInfo(name), b"x" * size)
    return hashlib.sha256(data.getvalue()).hexdigest(), data.getvalue()


@pytest.mark.parametrize("name", ["../out.py", "/out.py", "mine/../../out.py", ".size", "mine//x"])
def test_the_farm_refuses_a_path_that_leads_out_of_a_module(tmp_path, name):
    digest, data = archive_of("fine.py", name)
    with pytest.raises(farm_client.ProtocolError, match="which is in no module"):
        Uploads(tmp_path / "uploads").receive(digest, len(data), "key", 0, data)
    assert [path.name for path in tmp_path.rglob("*")] == ["uploads"]


@slow
def test_an_interrupted_or_wrong_upload_leaves_nothing_behind(serve):
    box = serve("--allow-code")
    digest, data = archive_of("mine.py", size=1000)
    send = functools.partial(box.call, "upload", size=len(data))
    assert send(digest=digest, key="a", offset=0, data=base64.b64encode(data[:500]).decode()) == 500
    with pytest.raises(farm_client.ProtocolError, match="does not match its digest"):
        send(digest="0" * 64, key="b", offset=0, data=base64.b64encode(data).decode())
    assert not list((box.state / "uploads").iterdir())
    box.kill()
    box.start()
    assert send(digest=digest, key="a", offset=500, data=base64.b64encode(data[500:]).decode()) == 0


def test_a_silent_upload_is_dropped(tmp_path):
    cache, (digest, data) = Uploads(tmp_path), archive_of("mine.py")
    cache.receive(digest, len(data), "key", 0, data[:9])
    count = psutil.Process().num_fds()
    cache.expire(float("inf"))
    assert psutil.Process().num_fds() < count


@slow
def test_the_cache_is_bounded_and_keeps_what_is_in_use(serve, mine):
    box = serve("--allow-code")
    with mine.make(box.address) as env:
        snapshot = env.snapshot(keep=600)
    wait_until(lambda: not box.held())
    for number in range(limits.CACHED_UPLOADS + 10):
        digest, data = archive_of(f"m{number}.py")
        box.call(
            "upload", digest=digest, size=len(data), key="k", offset=0, data=base64.b64encode(data).decode()
        )
    assert len(list((box.state / "uploads").iterdir())) == limits.CACHED_UPLOADS
    with farm_client.resume(snapshot) as env:
        assert env.call("level") == "a maze"
