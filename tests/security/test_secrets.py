"""Where tokens and whole lease ids must not turn up, and how other people's text is shown."""

import contextlib
import json
import pickle
import socket
import stat
import traceback

import gymnasium
import psutil
import pytest

import farm_client
from farm.daemon.rpc import listener
from farm.daemon.state_dir import StateDir
from farm_client import AuthError, EnvCrashed, EnvError, FarmError
from farm_client.farms.address import Address, choose_token, parse
from farm_client.farms.connection import Connection
from farm_client.protocol import VERSION
from harness import TOKEN, Relay, run_farm
from peers import BrokenFarm
from security_envs import FORGED


@pytest.fixture(scope="module")
def box(serve_module):
    environment = {"FARM_ADDRESS": f"farm://{TOKEN}@127.0.0.1"}
    return serve_module(
        "--import", "security_envs", "--reuse", "--http", "127.0.0.1:0", environment=environment
    )


def told(call, *args, **kwargs):
    """All that a user sees of the error, causes included."""
    with pytest.raises(Exception) as raised:
        call(*args, **kwargs)
    return "".join(traceback.format_exception(raised.value)) + repr(raised.value)


def metrics(box):
    text = box.get("/metrics")[1].decode()
    assert "farm_leases 1" in text
    return text


def assert_harmless(text):
    assert "forged" in text
    assert all(line.isprintable() for line in text.split("\n"))
    assert not any(line.startswith("2030") for line in text.splitlines())


def test_a_workers_env_does_not_inherit_the_token(box):
    with farm_client.make("Probe-v0", box.address) as env:
        environment = env.call("environment")
    assert "FARM_SLOT" in environment and TOKEN not in json.dumps(environment)


def test_no_secret_shows_in_logs_status_errors_reprs_or_the_process_list(box, caplog):
    caplog.set_level("DEBUG")
    with farm_client.make("Probe-v0", box.address) as env, box.proxy() as proxy:
        whole, worker = env.lease_id, box.held()[0]["name"]
        shown = [repr(env), str(env), repr(parse(box.address)), str(parse(box.address)), repr(vars(env))]
        shown += [repr(vars(env._lease.streams[0])), json.dumps(box.status()), metrics(box)]
        shown += [" ".join(one.cmdline()) for one in (psutil.Process(box.daemon.pid), *box.processes())]
        shown += [told(env.call, "complain"), told(env.call, "die")]
        shown += [told(proxy.step, whole + "0", 0), told(farm_client.attach, whole + "0", box.address)]
        shown += [told(farm_client.make, "CartPole-v1", box.address, token=TOKEN + "x")]
        shown += [told(farm_client.make, "CartPole-v1", box.address + suffix) for suffix in ("x", "?a=b")]
    shown += [told(env.reset), told(farm_client.attach, whole, box.address)]
    shown += [box.call("logs", worker=worker), json.dumps(box.status()), box.banner, box.log, caplog.text]
    assert whole[:8] in box.log
    assert not [text for text in shown if TOKEN in text or whole in text]


@pytest.mark.parametrize("where", ["url", "argument"])
def test_a_spec_holds_no_token_and_still_works(box, where):
    given = (
        {"address": box.address} if where == "url" else {"address": str(parse(box.address)), "token": TOKEN}
    )
    makers = (
        lambda: farm_client.make("Probe-v0", **given),
        lambda: gymnasium.make("farm_client:Farm-v0", env="Probe-v0", max_episode_steps=5, **given),
    )
    for make in makers:
        with make() as env:
            specs = env.spec, env.unwrapped.spec
        assert TOKEN not in "".join(repr(spec) + spec.to_json() for spec in specs)
        specs[0].make().close()
    with contextlib.closing(gymnasium.make_vec("farm_client:Farm-v0", 1, env="Probe-v0", **given)) as envs:
        assert TOKEN not in repr(envs.spec) + repr(envs)
    assert TOKEN not in told(gymnasium.make, "farm_client:Farm-v0", env="Probe-v0", wrappers=1, **given)


@pytest.mark.slow
def test_files_with_secrets_are_private_and_the_made_token_is_not_printed(serve):
    box = serve("--tls", token=None)
    token = (box.state / "token").read_text().strip()
    with farm_client.make("CartPole-v1", box.address, token=token) as env:
        secrets = (token.encode(), env.lease_id.encode(), b"PRIVATE KEY")
        files = [path for path in box.folder.rglob("*") if path.is_file()]
        for secret in secrets:
            holders = [path for path in files if secret in path.read_bytes()]
            assert {stat.S_IMODE(path.stat().st_mode) for path in holders} == {0o600}
            assert all(box.state in path.parents for path in holders)
    assert stat.S_IMODE(box.state.stat().st_mode) == 0o700 and len(token) >= 32


def test_a_snapshot_is_resumed_with_the_token_that_farm_address_has_for_its_farm_alone(address, monkeypatch):
    farm = parse(address)
    with farm_client.make("CartPole-v1", address) as env:
        env.reset(seed=0)
        saved = pickle.dumps(env.snapshot())
        monkeypatch.setattr("farm_client.farms.address._accepted", {})  # as in a new process
        monkeypatch.delenv("FARM_TOKEN", raising=False)
        other = f"farm://{farm.token}@127.0.0.2:{farm.port}"
        for listed in (other, "no:address"):
            monkeypatch.setenv("FARM_ADDRESS", listed)
            with pytest.raises(AuthError):
                farm_client.resume(pickle.loads(saved))
        monkeypatch.setenv("FARM_ADDRESS", f"farm://wrong@127.0.0.2:{farm.port},{address}")
        with farm_client.resume(pickle.loads(saved)) as twin:
            assert twin.step(0)[0].tolist() == env.step(0)[0].tolist()


class Elsewhere:
    """A socket as it would be if it led to another host."""

    getpeername, getsockname = (lambda self: ("192.0.2.1", 1)), (lambda self: ("192.0.2.2", 1))


def test_the_stored_token_goes_to_this_machines_farm_alone(serve, monkeypatch):
    # An earlier test's farm may have had the same port.
    monkeypatch.setattr("farm_client.farms.address._accepted", {})
    box = serve(token=None)
    monkeypatch.setenv("FARM_STATE_DIR", str(box.state))
    assert box.call("ping") == "pong"
    assert choose_token(parse(f"192.0.2.1:{box.port}"), Elsewhere()) == ""
    with Relay(box.address) as tunnel, pytest.raises(AuthError):
        Connection(parse(tunnel.address)).call("ping")
    box.stop()
    with BrokenFarm(port=box.port) as tunnel:  # on the very port, once the farm has gone
        gymnasium.make("farm_client:Farm-v0", env="A-v0", address=box.address).close()
    assert set(tunnel.tokens) == {""}


@pytest.mark.parametrize(
    ("host", "own", "other"),
    [("127.0.0.1", "127.0.0.1", "127.0.0.2"), ("0.0.0.0", "127.0.0.2", "::1"), ("::", "127.0.0.1", None)],
)
def test_the_stored_token_goes_only_to_an_interface_that_the_farm_listens_on(
    host, own, other, tmp_path, monkeypatch
):
    def offered(ip):
        with socket.create_connection((ip, port)) as sock:
            return choose_token(Address("localhost", port), sock)

    monkeypatch.setenv("FARM_STATE_DIR", str(tmp_path))
    monkeypatch.delenv("FARM_TOKEN", raising=False)
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        if host != "127.0.0.1":
            pytest.skip("needs IPv6 on loopback")
    with listener.bind(host, 0) as sock, contextlib.closing(StateDir(tmp_path)) as state:
        interface, port = sock.getsockname()[:2]
        state.open(interface, port)
        assert state.token() == offered(own)
        if other:
            with listener.bind(other, port):
                assert offered(other) == ""


def test_an_envs_text_stays_text_in_errors_and_logs(box, caplog):
    with farm_client.make("Probe-v0", box.address) as env:
        for method, kind in (("complain", EnvError), ("die", EnvCrashed)):
            with pytest.raises(kind) as raised:
                env.call(method)
            assert_harmless(str(raised.value))
    assert_harmless(caplog.text)
    assert_harmless(repr(farm_client.Opaque(FORGED, FORGED)))


def test_a_clients_text_stays_text_in_the_log_the_status_and_errors(box):
    (grant,) = box.call("lease", env=FORGED, count=1, key="k", holder=FORGED, timeout=30, protocol=VERSION)
    (held,) = box.held()
    assert_harmless(held["env"] + held["holder"])
    box.call("release", id=grant["lease"])
    assert_harmless(box.log)
    with pytest.raises(FarmError) as raised:
        farm_client.make(FORGED.replace(":", ""), box.address)
    assert_harmless(str(raised.value))


@pytest.mark.slow
def test_the_commands_show_no_secret_and_take_no_text_for_markup(box):
    with farm_client.make("Probe-v0", box.address) as env:
        worker = box.held()[0]["name"]
        with pytest.raises(EnvCrashed):
            env.call("die")
    (grant,) = box.call(
        "lease", env="[b]E[/b]", count=1, key="m", holder=FORGED, timeout=30, protocol=VERSION
    )
    runs = [
        run_farm(*arguments, FARM_ADDRESS=box.address, COLUMNS="400")
        for arguments in (["status"], ["status", "--json"], ["logs", worker])
    ]
    box.call("release", id=grant["lease"])
    assert_harmless(runs[0].stdout + runs[1].stdout)
    assert_harmless(runs[2].stdout.replace("\n", " "))  # a worker's log is the env's own, lines and all
    for run in runs:
        assert TOKEN not in run.stdout and grant["lease"] not in run.stdout
    assert "[b]E[/b]" in runs[0].stdout
