"""TLS on Pyro5 calls and on streams."""

import contextlib
import datetime
import ipaddress
import re
import socket
import ssl
import stat
import subprocess
import sys

import gymnasium
import psutil
import Pyro5.errors
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import farm_client
from farm_client import AuthError, NotAllowed, ProtocolError
from farm_client.farms.address import parse
from farm_client.farms.connection import Connection
from farm_client.protocol import limits
from farm_client.protocol.messages import Hello, Op, fields
from farm_client.protocol.values import encode
from harness import TOKEN, Relay, assert_same, clean_environment, play_alike, run_farm
from peers import Server, framed, greet, is_closed, read_to_end, soon, to_worker


@pytest.fixture(scope="module")
def box(serve_module):
    return serve_module("--tls", no_traceback=True)


class Authority:
    def __init__(self, folder, name):
        self._folder, self._name, self._key = folder, name, ec.generate_private_key(ec.SECP256R1())
        self.file, _ = self.issue(name, key=self._key)

    def issue(self, name, ip="127.0.0.1", key=None):
        """The files of a certificate and of its key."""
        key, now = (
            key or ec.generate_private_key(ec.SECP256R1()),
            datetime.datetime.now(datetime.timezone.utc),
        )
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={one}") for one in (self._name, name))
        day, pem = datetime.timedelta(days=1), serialization.Encoding.PEM
        certificate = (
            x509.CertificateBuilder(
                issuer, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
            )
            .add_extension(x509.BasicConstraints(key is self._key, None), critical=True)
            .add_extension(
                x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(ip))]), critical=False
            )
            .sign(self._key, hashes.SHA256())
        )
        files = self._folder / f"{name}.pem", self._folder / f"{name}.key"
        files[0].write_bytes(certificate.public_bytes(pem))
        files[1].write_bytes(
            key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )
        return files


def ping(url):
    return Connection(parse(url)).call("ping", 30)


class Tap(Relay):
    """Keeps all that it carries."""

    def __init__(self, address):
        self.carried = bytearray()
        super().__init__(address)

    def _pump(self, source, sink, to_client):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                self.carried += data
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)


def test_the_printed_url_is_all_that_a_client_needs(box):
    assert re.search(r"farms://\S+\?pin=[0-9a-f]{64}", box.banner)
    with farm_client.make("CartPole-v1", box.address) as env:
        play_alike(env, gymnasium.make("CartPole-v1"), 100)
        with env.spec.make() as twin:
            twin.reset()
    with contextlib.closing(farm_client.make_vec("CartPole-v1", 4, box.address)) as envs:
        play_alike(envs, gymnasium.make_vec("CartPole-v1", 4, "sync"), 100)


def test_a_message_of_many_records_arrives_whole_both_ways(box):
    data = bytes(range(256)) * 40_000
    with farm_client.make("CartPole-v1", box.address) as env:
        env.set_wrapper_attr("luggage", data)
        assert env.get_wrapper_attr("luggage") == data


def test_nothing_readable_crosses_the_wire(box):
    with Tap(box.address) as tap, farm_client.make("CartPole-v1", tap.address) as env:
        observation, _ = env.reset(seed=0)
        secrets = [TOKEN.encode(), env.lease_id.encode(), b"CartPole", b"PYRO", observation.tobytes()]
    assert b"FARM" in tap.carried  # a stream's prefix, so we did listen
    assert not [secret for secret in secrets if secret in tap.carried]


def test_plaintext_is_refused_with_the_reason(box):
    with pytest.raises(NotAllowed, match=r"only TLS.*farms://"):
        farm_client.make("CartPole-v1", f"farm://{TOKEN}@{box.host}:{box.port}")
    with box.proxy() as proxy, pytest.raises(Pyro5.errors.CommunicationError, match="only TLS"):
        proxy.ping()


def test_a_client_never_falls_back_to_plaintext(shared_box):
    with Tap(shared_box.address) as tap, pytest.raises(ProtocolError, match="does not speak TLS"):
        farm_client.make("CartPole-v1", tap.address.replace("farm://", "farms://"))
    assert tap.carried.startswith(b"\x16") and TOKEN.encode() not in tap.carried


@pytest.mark.parametrize("trust", ["pin", "ca", "system", "other host"])
def test_a_client_sends_nothing_to_a_farm_that_it_has_not_verified(tmp_path, trust):
    authority, heard = Authority(tmp_path, "root"), []
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(
        *authority.issue("impostor", "127.0.0.9" if trust == "other host" else "127.0.0.1")
    )
    options = {
        "pin": f"?pin={'0' * 64}",
        "ca": f"?ca={Authority(tmp_path, 'another').file}",
        "system": "",
        "other host": f"?ca={authority.file}",
    }

    def listen(sock):
        with context.wrap_socket(sock, server_side=True) as secured:
            heard.append(secured.recv(4096))

    with Server(listen) as impostor, pytest.raises(AuthError, match="certificate"):
        farm_client.make("CartPole-v1", f"farms://{TOKEN}@{impostor.address}{options[trust]}")
    assert impostor.connections == 1 and not any(heard)


def test_a_failing_handshake_does_not_disturb_the_running_stream(box):
    local = gymnasium.make("CartPole-v1")
    with farm_client.make("CartPole-v1", box.address) as env, contextlib.ExitStack() as stack:
        assert_same(env.reset(seed=1), local.reset(seed=1))
        wire, worker = env._lease.streams[0].connection, psutil.Process(box.pid_of(env))
        descriptors = worker.num_fds()
        silent, halting, plain = (stack.enter_context(to_worker(box, env.lease_id)) for _ in range(3))
        halting.sendall(b"\x16\x03\x01\x02")
        plain.sendall(framed(encode(fields(Hello(env.lease_id, "raw", False, 60, False))), 0, Op.HELLO))
        read_to_end(plain)
        assert greet(box, env.lease_id, "wrong")[1].op == Op.GOODBYE
        assert_same(env.step(0), local.step(0))
        assert not is_closed(silent) and not is_closed(halting)  # the step did not wait for them

        for _ in range(3 * limits.GREETINGS):
            stack.enter_context(to_worker(box, env.lease_id))
        assert greet(box, env.lease_id, "wrong")[1].op == Op.GOODBYE
        assert is_closed(silent) and worker.num_fds() <= descriptors + limits.GREETINGS
        assert_same(env.step(1), local.step(1))
        assert env._lease.streams[0].connection is wire


@pytest.mark.slow
def test_a_worker_hangs_up_on_a_stream_that_stays_silent(box):
    with farm_client.make("CartPole-v1", box.address) as env, to_worker(box, env.lease_id) as silent:
        assert read_to_end(silent) == b""
        env.reset()


@pytest.mark.slow
def test_a_stock_proxy_can_speak_tls(serve, tmp_path):
    authority = Authority(tmp_path, "root")
    cert, key = authority.issue("farm")
    box = serve("--tls-cert", cert, "--tls-key", key)
    script = (
        f"import Pyro5.api; proxy = Pyro5.api.Proxy('PYRO:farm@127.0.0.1:{box.port}');"
        f"proxy._pyroHandshake = '{TOKEN}'; print(proxy.reset(proxy.acquire('FrozenLake-v1'))[0])"
    )
    environment = clean_environment(PYRO_SSL="true", PYRO_SSL_CACERTS=str(authority.file))
    run = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=90
    )
    assert run.stdout == "0\n", run.stderr


@pytest.mark.slow
def test_a_restarted_daemon_keeps_its_certificate_and_adopts_its_workers(serve):
    box = serve("--tls")
    address = box.address
    with Relay(address) as relay, farm_client.make("CartPole-v1", relay.address) as env:
        pid = box.pid_of(env)

        def before_step(step):
            if step == 3:
                box.kill()
            if step == 6:
                box.start()
                relay.cut()  # so the old worker must shake hands for the new daemon

        play_alike(env, gymnasium.make("CartPole-v1"), 20, before_step=before_step)
        assert (box.address, box.pid_of(env)) == (address, pid)
    assert {stat.S_IMODE(path.stat().st_mode) for path in box.state.glob("*.pem")} == {0o600}


@pytest.mark.slow
def test_own_and_client_certificates(serve, tmp_path):
    authority = Authority(tmp_path, "root")
    cert, key = authority.issue("farm")
    box = serve("--tls-cert", cert, "--tls-key", key, "--tls-client-ca", authority.file)
    ours = "&cert={}&key={}".format(*authority.issue("learner"))
    foreign = "&cert={}&key={}".format(*Authority(tmp_path, "another").issue("stranger"))
    pinned, by_authority = box.address, box.address.partition("?")[0] + f"?ca={authority.file}"
    for shown in ("", foreign):
        with pytest.raises(AuthError, match="client certificate"):
            ping(pinned + shown)
    with pytest.raises(AuthError, match="token"):
        ping(pinned.replace(TOKEN, "wrong") + ours)
    with pytest.raises(AuthError, match="cannot be used"):
        ping(f"{pinned}&cert={tmp_path / 'absent'}")

    authority.issue("farm")  # renewing the files in place changes nothing until a restart
    for box.address in (pinned + ours, by_authority + ours):
        with farm_client.make("CartPole-v1", box.address) as env:
            play_alike(env, gymnasium.make("CartPole-v1"), 5)
            # A worker demands one too.
            bare = Connection(parse(pinned)).secure(to_worker(box, env.lease_id), soon())
            with bare, pytest.raises((ssl.SSLError, ConnectionResetError), match=r"CERTIFICATE|reset"):
                bare.recv(1)


@pytest.mark.slow
def test_unusable_certificate_files_stop_the_start_with_one_line(tmp_path):
    authority = Authority(tmp_path, "root")
    place = ("--host", "127.0.0.1", "--port", 0, "--state-dir", tmp_path / "state")
    for flags, said in [((), "go together"), (("--tls-key", authority.issue("other")[1]), "matching")]:
        run = run_farm("serve", *place, "--tls-cert", authority.file, *flags)
        assert run.returncode and said in run.stderr and len(run.stderr.splitlines()) == 1
