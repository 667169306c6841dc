"""What a token holder cannot do on a farm without --allow-code."""

import marshal
from functools import partial

import cloudpickle
import gymnasium
import Pyro5.api
import pytest
import serpent
from Pyro5.serializers import serializers

import farm_client
import security_envs
from farm_client import LeaseLost, NotAllowed, UnknownEnv
from farm_client.protocol import VERSION, pyro
from farm_client.protocol.messages import Build, Op, Recipe, fields
from farm_client.protocol.values import dumps, encode
from peers import admitted, failure_of, greet, read_message, take_lease

PLAIN_SERIALIZERS = sorted(set(serializers) - {"marshal"})


@pytest.fixture(scope="module")
def box(serve_module):
    box = serve_module("--import", "security_envs", "--reuse", no_traceback=True)
    (box.folder / "unnamed.py").write_text("open('imported', 'w')")
    return box


@pytest.fixture(scope="module")
def probe(box):
    with farm_client.make("Probe-v0", box.address) as env:
        yield env


@pytest.fixture(scope="module")
def refusal(box):
    """Of a build that skips the client's and the daemon's checks. One worker takes them all."""
    lease = take_lease(box, "Probe-v0")
    wire, _ = greet(box, lease)
    numbers = iter(range(1, 1000))

    def of(env="Probe-v0", **parts):
        recipe = fields(Recipe(env, python=farm_client.building.recipes.PYTHON)) | parts
        return failure_of(wire, Op.BUILD, next(numbers), encode((fields(Build([dumps(recipe)])),)))

    yield of
    wire.close()


class Touch:
    """Unpickling it is enough to run code."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return security_envs.touch, (self.path,)


def test_a_factory_is_refused_with_the_remedy(box, tmp_path):
    with pytest.raises(NotAllowed, match="--allow-code"):
        farm_client.make(partial(security_envs.touch, tmp_path / "ran"), box.address)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("place", ["factory", "code_kwargs", "wrappers"])
def test_a_worker_unpickles_nothing(refusal, tmp_path, place):
    code = cloudpickle.dumps(Touch(tmp_path / "ran"))
    assert isinstance(refusal(**{place: [{"code": code}] if place == "wrappers" else code}), NotAllowed)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "env",
    ["unnamed:CartPole-v1", "security_envs_2:A-v0", "unnamed:security_envs:Probe-v0", "Farm-v0", "Farm"],
)
def test_an_id_imports_nothing_that_the_operator_did_not_name(box, refusal, env):
    assert isinstance(refusal(env), NotAllowed)
    assert not (box.folder / "imported").exists()


@pytest.mark.parametrize(
    "name",
    [
        "unnamed:Wrapper",
        "os:system",
        "gymnasium:Wrapper",
        "gymnasium.wrappers_too:X",
        "gymnasium.wrappers.__main__:X",
        "gymnasium.wrappers.absent:X",
        "gymnasium.wrappers:vector",
        "gymnasium.wrappers.common:gym.make",
        "gymnasium.wrappers.common:deepcopy",
        "security_envs:touch",
        "security_envs:Popen",
        "security_envs:Probe",
        "security_envs:Borrowed",
        "security_envs:_Hidden",
        "security_envs",
        "",
    ],
)
def test_a_wrapper_must_be_a_wrapper_class_from_an_allowed_package(box, refusal, name):
    assert isinstance(refusal(wrappers=[{"name": name}]), NotAllowed)
    assert not (box.folder / "imported").exists()


def test_wrappers_from_gymnasium_and_from_named_packages_need_no_code(box):
    wrappers = [security_envs.Doubled, partial(gymnasium.wrappers.ClipReward, max_reward=1.5)]
    with farm_client.make("CartPole-v1", box.address, wrappers=wrappers) as env:
        env.reset()
        assert env.step(0)[1] == 1.5


@pytest.mark.parametrize(
    "name", ["_private", "__class__", "spec.make", "unwrapped._private", "get_wrapper_attr"]
)
def test_private_and_dotted_attributes_are_out_of_reach(probe, name):
    uses = (
        probe.get_wrapper_attr,
        probe.has_wrapper_attr,
        probe.call,
        partial(probe.set_wrapper_attr, value=0),
    )
    for use in uses:
        with pytest.raises(NotAllowed, match="--allow-code"):
            use(name)
    assert probe.get_wrapper_attr("public") == 1


def test_no_call_goes_past_the_operators_wrappers(probe):
    assert probe.get_wrapper_attr("unwrapped.public") == 1
    with pytest.raises(NotAllowed, match=r"past the wrappers.*--allow-code"):
        probe.call("unwrapped.reset")


def test_a_checkpoint_cannot_set_a_private_attribute(box):
    with farm_client.make("CartPole-v1", box.address) as env:
        wire, _ = greet(box, env.lease_id)
        checkpoint = dumps({"state": {"attributes": {"__class__.x": 1}}})
        assert isinstance(failure_of(wire, Op.LOAD_CHECKPOINTS, 1, encode(({0: checkpoint},))), NotAllowed)
        box.call("release", id=env.lease_id)


def test_a_lease_cannot_be_used_by_part_of_its_id(box, probe):
    whole = probe.lease_id
    with box.proxy() as proxy:
        for offered in (whole[:8], whole[:-1], whole[:-1] + "x", whole + "0", ""):
            for use in (
                partial(proxy.step, offered, 0),
                partial(proxy.reset, offered),
                partial(proxy.connect, offered, protocol=VERSION),
            ):
                with pytest.raises(LookupError, match="LeaseLost"):
                    use()
            with pytest.raises(LeaseLost):
                farm_client.attach(offered, box.address)
            assert greet(box, whole, offered)[1].op == Op.GOODBYE  # even with a ticket
    assert probe.reset() == (0, {})


def test_only_the_farms_own_methods_can_be_called(box):
    with box.proxy() as proxy:
        for name in ("stock", "tickets", "_find", "stock.acquire", "__init__"):
            with pytest.raises(AttributeError):
                proxy._pyroInvoke(name, [], {})
        for name in ("registered", "info"):
            with pytest.raises(AttributeError):
                proxy._pyroInvoke(name, [], {}, objectId="Pyro.Daemon")


def test_a_peer_cannot_switch_to_marshal_after_the_handshake(box):
    with admitted(box) as sock:
        sock.sendall(pyro.pack(pyro.INVOKE, marshal.dumps(("farm", "drain", [], {})), serializer=2))
        envelope, payload = read_message(sock)
    assert envelope.flags & pyro.EXCEPTION and b"NotAllowed" in payload
    assert not box.status()["draining"]


def test_a_repeated_key_hides_no_object(box):
    hidden = b"\x82\xa1a\x81\xa9__class__\xb2Pyro5.client.Proxy\xa1a\x01"
    with admitted(box) as sock:
        sock.sendall(pyro.pack(pyro.INVOKE, b"\x94\xa4farm\xa4ping\x90" + hidden, pyro.MSGPACK))
        assert b"NotAllowed" in read_message(sock)[1]


@pytest.mark.parametrize("serializer", PLAIN_SERIALIZERS)
def test_errors_carry_no_traceback_of_the_daemon(box, serializer):
    with box.proxy() as proxy:
        proxy._pyroSerializer = serializer
        batch = Pyro5.api.BatchProxy(proxy)
        batch.ping()
        batch.step("none", 0)
        for call in (lambda: proxy.step("none", 0), proxy.step, lambda: list(batch())):
            with pytest.raises((LookupError, TypeError), match=r"LeaseLost|missing") as raised:
                call()
            assert not getattr(raised.value, "_pyroTraceback", None)


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("acquire", {"env": "CartPole-v1", "env_kwargs": [1]}),
        ("acquire", {"env": 7}),
        ("acquire", {"env": "CartPole-v1", "acquire_timeout": "long"}),
        ("step", {"id": ["a"], "action": 0}),
        ("logs", {"worker": None}),
        ("renew", {"workers": 0}),
        ("replace", {"id": "a", "worker": "w", "timeout": 10**400}),
    ],
)
def test_malformed_arguments_get_a_typed_error(box, method, arguments):
    with box.proxy() as proxy, pytest.raises(ValueError, match=r"^ProtocolError: "):
        getattr(proxy, method)(**arguments)


@pytest.mark.parametrize("serializer", PLAIN_SERIALIZERS)
def test_bytes_in_an_info_do_not_cost_a_proxy_its_connection(box, serializer):
    with box.proxy() as proxy:
        proxy._pyroSerializer = serializer
        lease = proxy.acquire("Probe-v0")
        assert serpent.tobytes(proxy.reset(lease, options={"raw": True})[1]["raw"]) == b"\xff"
        proxy.release(lease)


def test_logs_reads_nothing_but_a_workers_log(box):
    assert [box.call("logs", worker=name) for name in ("..", "../leases", "/")] == [None] * 3


@pytest.mark.slow
def test_only_the_listed_envs_are_served_even_with_allow_code(serve):
    box = serve("--env", "CartPole-v1", "--allow-code")
    with pytest.raises(UnknownEnv, match="serves only CartPole-v1"):
        farm_client.make("Acrobot-v1", box.address)
    with pytest.raises(NotAllowed, match="serves only CartPole-v1"):
        farm_client.make(security_envs.Probe, box.address)
    wire, _ = greet(box, take_lease(box))  # a lease for the one, and a recipe for the other
    build = Build([dumps(fields(Recipe("Acrobot-v1")))])
    assert isinstance(failure_of(wire, Op.BUILD, 1, encode((fields(build),))), UnknownEnv)


def test_a_vector_envs_own_accessors_are_out_of_reach(probe):
    for name in ("call", "get_attr", "set_attr"):
        with pytest.raises(NotAllowed):
            probe.call(name, "_private")
