"""Several farms used as one: where leases go."""

import contextlib
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import pytest

import farm_client
from farm_client import AuthError, EnvError, FarmFull, FarmUnavailable, LeaseLost, UnknownEnv, make, make_vec
from farm_client.core.acquiring import spread
from farm_client.farms.listing import AddressListing
from farm_client.protocol.messages import Offer
from farm_client.transport.procedures import run
from harness import TOKEN, assert_same, play_alike, wait_until

CARTPOLE = "CartPole-v1"


@pytest.fixture(scope="module")
def boxes(serve_module):
    """A farm of two workers that has the rare envs, and one of three that lacks them."""
    flags = "--reuse", "--workers", 2, "--import", "fleet_envs"
    small = serve_module(*flags, environment={"HAS_SIMULATOR": "1"})
    return small, serve_module("--reuse", "--workers", 3, "--allow-code")


@pytest.fixture
def fleet(boxes):
    yield [box.address for box in boxes]
    wait_until(lambda: leases(boxes) == [0, 0])


@pytest.fixture
def dead():
    """An address that refuses connections."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{sock.getsockname()[1]}"


def leases(boxes):
    return [box.status()["leases"] for box in boxes]


def twin(count):
    return gymnasium.make_vec(CARTPOLE, count, "sync")


def test_make_picks_the_farm_with_the_most_room(boxes, fleet):
    with make(CARTPOLE, fleet):
        assert leases(boxes) == [0, 1]
    with make(CARTPOLE, fleet[1]), make(CARTPOLE, fleet[1]), make(CARTPOLE, fleet):
        assert leases(boxes) == [1, 2]


@pytest.mark.parametrize(
    ("offers", "count", "shares"),
    [
        ([(8, 32, 32), (2, 32, 32)], 10, [8, 2]),
        ([(8, 32, 32), (2, 32, 32)], 20, [16, 4]),
        ([(8, 32, 26), (8, 32, 32)], 10, [2, 8]),  # six of the first one's cores are busy
        ([(8, 3, 3), (2, 32, 32)], 10, [3, 7]),
        ([(8, 3, 3), (2, 8, 6)], 10, [0, 0]),
    ],
)
def test_workers_are_spread_by_free_cores(offers, count, shares):
    chosen = spread({index: Offer("", *offer) for index, offer in enumerate(offers)}, [[0, 1]] * count)
    assert [chosen.count(0), chosen.count(1)] == shares


def test_a_worker_gives_way_to_one_that_has_no_other_farm():
    offers = {"a": Offer("", 1, 2, 2), "b": Offer("", 8, 1, 1), "c": Offer("", 8, 1, 1)}
    assert spread(offers, ["abc", "ab", "bc", "c"]) == ["a", "a", "b", "c"]
    assert spread(offers, ["bc", "bc", "c"]) == []


@pytest.mark.parametrize(("per_worker", "workers"), [(7, 1), (4, 2), (2, 4), (None, None)])
def test_results_do_not_depend_on_the_placement(boxes, fleet, per_worker, workers):
    with make_vec(CARTPOLE, 7, fleet, envs_per_worker=per_worker) as envs:
        assert workers is None or sum(leases(boxes)) == workers
        assert workers == 1 or all(leases(boxes))
        play_alike(envs, twin(7), 60)


def test_a_vector_that_does_not_fit_takes_nothing(boxes, fleet):
    with make(CARTPOLE, fleet), pytest.raises(FarmFull, match=r"no room for 5 more: .* has 2 of 3 free"):
        try:
            make_vec(CARTPOLE, 5, fleet, envs_per_worker=1, acquire_timeout=0.2)
        finally:
            assert leases(boxes) == [0, 1]


def test_a_vector_that_can_never_fit_does_not_wait(fleet):
    with pytest.raises(FarmFull, match="no room for 6 more"):
        make_vec(CARTPOLE, 6, fleet, envs_per_worker=1, acquire_timeout=1000)


def test_leases_are_given_back_when_another_client_is_quicker(boxes, fleet, monkeypatch):
    with contextlib.ExitStack() as rivals:

        def spread_too_late(offers, choices):
            monkeypatch.undo()
            rivals.enter_context(make(CARTPOLE, fleet[1]))
            return spread(offers, choices)

        monkeypatch.setattr(farm_client.core.acquiring, "spread", spread_too_late)
        with pytest.raises(FarmFull):
            make_vec(CARTPOLE, 5, fleet, envs_per_worker=1, acquire_timeout=0)
        assert leases(boxes) == [0, 1]


def test_clients_that_each_want_most_of_the_fleet_take_turns(fleet):
    def use(seed):
        with make_vec(CARTPOLE, 4, fleet, envs_per_worker=1) as envs:
            play_alike(envs, twin(4), 5, seed)

    with ThreadPoolExecutor(3) as clients:
        assert len(list(clients.map(use, range(6)))) == 6


def test_a_full_fleet_is_tried_again(boxes, fleet):
    first = make_vec(CARTPOLE, 5, fleet, envs_per_worker=1)
    threading.Timer(0.3, first.close).start()
    with make(CARTPOLE, fleet) as env:
        assert_same(env.reset(seed=1), gymnasium.make(CARTPOLE).reset(seed=1))


def test_two_addresses_of_one_farm_count_once(fleet):
    with pytest.raises(FarmFull):
        make_vec(CARTPOLE, 3, [fleet[0], fleet[0].replace("127.0.0.1", "localhost")], envs_per_worker=1)


def test_dead_and_refusing_farms_are_passed_over_with_a_warning(boxes, fleet, dead, caplog):
    with caplog.at_level(logging.WARNING), make(CARTPOLE, [dead, fleet[1].replace(TOKEN, "wrong"), fleet[0]]):
        assert leases(boxes) == [1, 0]
    assert f"No farm answers at {dead}" in caplog.text
    assert f"Farm 127.0.0.1:{boxes[1].port}" in caplog.text


@pytest.mark.slow
@pytest.mark.timeout(120)
def test_silent_farms_are_probed_together_and_then_left_alone(fleet):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(80)]
        silent = [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]
        for _ in range(3):  # one after another, the probes alone would pass this test's time limit
            make(CARTPOLE, [*silent, *fleet]).close()
        for server in servers:
            server.setblocking(False)
            server.accept()[0].close()
            with pytest.raises(BlockingIOError):
                server.accept()


@pytest.mark.slow
def test_a_fleet_that_cannot_be_used_gives_each_reason(boxes, fleet, dead, tmp_path):
    wrong = [address.replace(TOKEN, "wrong") for address in fleet]
    with pytest.raises(AuthError, match=f"(?s)No farm of the fleet.*{boxes[0].port}.*{boxes[1].port}"):
        make(CARTPOLE, wrong, acquire_timeout=0)
    with pytest.raises(FarmUnavailable, match=f"(?s){dead}.*{boxes[0].port}"):
        make_vec(CARTPOLE, 4, [dead, wrong[0]], acquire_timeout=1000)
    (tmp_path / "farms.txt").write_text("# none yet\n")
    with pytest.raises(FarmUnavailable, match=r"farms\.txt lists no farm"):
        make(CARTPOLE, f"@{tmp_path}/farms.txt", acquire_timeout=0)


@pytest.mark.parametrize("env_id", ["Rare-v0", "fleet_envs:Picky-v0"])
def test_a_box_that_lacks_the_env_is_passed_over(boxes, fleet, env_id):
    with make(env_id, fleet):
        assert leases(boxes) == [1, 0]


@pytest.mark.slow
def test_a_vector_is_packed_for_the_boxes_that_have_its_env(boxes, serve):
    lacking = serve("--workers", 1)
    with make_vec("Rare-v0", 6, [boxes[0].address, lacking.address]) as envs:
        assert lacking.status()["leases"] == 0
        play_alike(envs, twin(6), 30)


@pytest.mark.slow
def test_an_env_that_no_box_has_fails_without_waiting_for_the_dead(fleet, dead):
    with pytest.raises(UnknownEnv, match="CartPole-v1"):
        make("CartPoel-v1", [*fleet, dead], acquire_timeout=1000)
    with pytest.raises(EnvError, match="not installed"):
        make("fleet_envs:Picky-v0", [fleet[1], dead], acquire_timeout=1000)


def test_the_file_limits_what_a_process_takes_from_a_farm(boxes, fleet, tmp_path):
    (tmp_path / "farms.txt").write_text(f"{fleet[0]} 0\n{fleet[1]} 2\n")
    address = f"@{tmp_path}/farms.txt"
    with make(CARTPOLE, address), make(CARTPOLE, address):
        with pytest.raises(FarmFull, match="has 0 of 2 free"):
            make(CARTPOLE, address, acquire_timeout=0)
        assert leases(boxes) == [0, 2]
    with make_vec(CARTPOLE, 2, address, envs_per_worker=1, acquire_timeout=0):
        assert leases(boxes) == [0, 2]


def test_a_box_joins_through_the_file_while_a_client_waits(boxes, fleet, tmp_path):
    file = tmp_path / "farms.txt"
    file.write_text(fleet[0])
    threading.Timer(0.3, file.write_text, ["\n".join(fleet)]).start()
    with make_vec(CARTPOLE, 5, f"@{file}", envs_per_worker=1):
        assert leases(boxes) == [2, 3]


def test_a_slip_in_the_file_or_a_change_of_directory_ends_no_run(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    file = tmp_path / "farms.txt"
    file.write_text("127.0.0.1:1\n")
    fleet = AddressListing("@farms.txt")
    before = run(fleet.look())
    monkeypatch.chdir("/")
    file.write_text("127.0.0.1:1\n127.0.0.1:two\n")
    assert run(fleet.look()) == run(fleet.look()) == before
    assert caplog.text.count("line 2") == 1
    file.write_text("127.0.0.1:1\n127.0.0.1:2\n")
    assert [farm.name for farm in run(fleet.look())] == ["127.0.0.1:1", "127.0.0.1:2"]


def test_attach_finds_the_farm_that_has_the_lease(fleet, dead):
    with make(CARTPOLE, fleet[1]) as first, gymnasium.make(CARTPOLE) as local:
        assert_same(first.reset(seed=3), local.reset(seed=3))
        with farm_client.attach(first.lease_id, [dead, *fleet]) as second:
            assert_same(second.step(1), local.step(1))
    with pytest.raises(LeaseLost, match="No farm of the fleet"):
        farm_client.attach("0" * 40, fleet)


def test_a_spec_rebuilds_the_env_on_the_fleet_and_holds_no_token(fleet):
    with gymnasium.make("farm_client:Farm-v0", env=CARTPOLE, address=fleet) as env, env.spec.make() as again:
        assert TOKEN not in env.spec.to_json()
        assert_same(again.reset(seed=1), env.reset(seed=1))
