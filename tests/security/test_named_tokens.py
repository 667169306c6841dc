"""A named token reaches only what is its own, stays within its quota, and ends when it is removed."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

import farm_client
import security_envs
from farm.cli import main
from farm_client import AuthError, EnvCrashed, FarmFull, LeaseLost, LimitExceeded, NotAllowed, SnapshotLost
from farm_client.core import copying
from harness import is_alive, play_alike, sync, wait_until
from teams import Team, farm_token

pytestmark = pytest.mark.slow

OWN_TOKEN_ONLY = {"renew", "drain", "stop", "stopping"}


@pytest.fixture(scope="module")
def box(serve_module):
    flags = "--http", 0, "--import", "watched,security_envs", "--allow-code", "--reuse", "--workers", 6
    return serve_module(*flags, no_traceback=True)


@pytest.fixture
def team(box):
    """Each test's tokens take the same names as the last one's."""
    teams = []
    yield lambda *arguments: teams.append(Team(box, *arguments)) or teams[-1]
    for one in teams:
        farm_token(box.state, "remove", one.name)
    wait_until(lambda: not box.status()["leases"] and not box.processes("snapshots"))


def outcome(call, *args, **kwargs):
    try:
        return call(*args, **kwargs)
    except farm_client.FarmError as error:
        return type(error), str(error)


def id_of(snapshot):
    return copying.ids(snapshot._parts)[0]


def test_every_method_answers_for_anothers_things_as_for_unknown_ones(box, team):
    vision, ci = team("vision"), team("ci")
    with farm_client.make("Plain-v0", vision.address) as env, ci.proxy() as proxy:
        env.reset(), env.call("say", "a result")
        (held,), snapshot = vision.held(), env.snapshot()
        (own,) = ci.lease("own")

        def answers(lease, worker, saved):
            requests = [
                ["a", "replace", {"id": lease, "worker": worker}, 1, 0],
                ["b", "lease", {"env": "Plain-v0", "count": 1, "snapshots": [saved]}, 1, 0],
            ]
            calls = [
                ("reset", {"id": lease}),
                ("step", {"id": lease, "action": 0}),
                ("spaces", {"id": lease}),
                ("release", {"id": lease}),
                ("release", {"id": lease[:8]}),
                ("logs", {"worker": worker}),
                ("output", {"cursors": [[worker, lease[:8], 0]]}),
                ("connect", {"id": lease}),
                ("connect", {"id": lease, "worker": worker}),
                ("expire", {"id": lease, "worker": worker}),
                ("replace", {"id": lease, "worker": worker, "timeout": 1}),
                ("replace", {"id": own["lease"], "worker": own["worker"], "timeout": 1, "snapshot": saved}),
                ("wait", {"holder": "", "requests": requests, "withdrawn": [], "timeout": 1}),
                ("recycle", {"id": lease}),
                ("leave", {"id": lease, "worker": worker}),
                ("list_files", {"id": lease, "worker": worker}),
                ("read_files", {"id": lease, "worker": worker, "parts": [["0/log", 0, 9]]}),
                ("check_files", {"id": lease, "worker": worker, "parts": [["0/log", 0, 9]]}),
                ("drop_files", {"id": lease, "worker": worker}),
                ("check_snapshot", {"id": saved}),
                ("close_snapshots", {"ids": [saved]}),
            ]
            found = [outcome(ci.call, method, **arguments) for method, arguments in calls]
            found.append(outcome(ci.lease, "copy", snapshots=[saved]))
            found += [ci.call(method, id=own["lease"], worker=worker) for method in ("connect", "expire")]
            found.append(ci.get(f"/frames/{worker}/0"))
            text = repr(found).replace(lease, "ID").replace(lease[:8], "SHORT").replace(worker, "WORKER")
            return {method for method, _ in calls}, text

        tried, theirs = answers(env.lease_id, held["name"], id_of(snapshot))
        assert theirs == answers("f" * 40, "weeeeeeee", "s" + "f" * 48)[1]

        with pytest.raises(SnapshotLost):  # not even the farm's own token can hand its state to another
            box.call("replace", id=own["lease"], worker=own["worker"], timeout=1, snapshot=id_of(snapshot))

        proxy._pyroBind()
        name_nothing = {"ping", "why_unready", "offer", "status", "acquire", "lease", "upload"}
        assert proxy._pyroMethods == tried | name_nothing | OWN_TOKEN_ONLY, "try the new method here"

        env.step(0)
        assert vision.pid_of(env) == held["pid"]
        assert "a result" in env.logs() and "a result" in vision.call("logs", worker=held["name"])
        assert vision.get(f"/frames/{held['name']}/0")[0] == 409  # it is reached, and cannot render
        env.restore(snapshot)
    with pytest.raises(LeaseLost, match="There is no lease"):  # nor does it learn how that one ended
        ci.call("connect", id=env.lease_id)


def test_it_can_ping_but_cannot_stop_drain_or_renew(box, team):
    ci = team("ci", "--allow-code")
    assert (ci.call("ping"), ci.call("why_unready")) == ("pong", None)
    with ci.proxy() as proxy:
        for method in OWN_TOKEN_ONLY:
            with pytest.raises(PermissionError, match=f"Only the farm's own token may call {method}"):
                getattr(proxy, method)()
    for command in ("stop", "drain", "renew"):
        result = CliRunner().invoke(main, [command, ci.address])
        assert result.exit_code == 1 and "named token ci" in result.output
    assert not box.status()["draining"] and "renewing" not in box.log


def test_a_retry_gets_its_own_tokens_leases_only(team):
    vision, ci = team("vision"), team("ci")
    first, other, retry = (one.lease("the same key")[0]["lease"] for one in (vision, ci, vision))
    assert first == retry != other


def test_stock_proxies_keep_to_their_token_and_the_farms_own_reaches_all(box, team):
    vision, ci = team("vision", "--max-workers", 1), team("ci")
    with vision.proxy() as owner, ci.proxy() as other, box.proxy() as operator:
        lease, local = owner.acquire("CartPole-v1"), gymnasium.make("CartPole-v1")
        assert owner.reset(lease, 0)[0] == local.reset(seed=0)[0].tolist()
        for call in (lambda: other.step(lease, 0), lambda: other.reset(lease), lambda: other.spaces(lease)):
            with pytest.raises(LookupError, match="There is no lease"):
                call()
        for proxy in (operator, owner):
            assert proxy.step(lease, 1)[0] == local.step(1)[0].tolist()
        with pytest.raises(RuntimeError, match="has a quota of 1"):
            owner.acquire("CartPole-v1", acquire_timeout=0)
        with pytest.raises(PermissionError, match="The token ci may not run code"):
            other.acquire("this:Env-v0")
        assert [proxy.release(lease[:8]) for proxy in (other, operator)] == [False, True]


def metrics(team):
    families = text_string_to_metric_families(team.get("/metrics")[1].decode())
    return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}


def test_status_the_page_and_metrics_show_use_by_name_and_a_named_token_only_its_own(box, team):
    vision, ci, operator = team("vision", "--max-workers", 3), team("ci"), Team(box)
    with farm_client.make("Plain-v0", vision.address) as env:
        with pytest.raises(EnvCrashed):
            env.call("die", "last words")
        env.reset(), env.snapshot()
        steps = [0]

        def shows_in_history():
            env.step(0)
            steps[0] += 1
            return any(rate for _, rate in vision.page_status()["history"])

        wait_until(shows_in_history)
        use = {"name": "vision", "workers": 1, "snapshots": 1, "waiting": 0, "max_workers": 3}
        for status in (vision.status(), vision.page_status(), box.status(), operator.page_status()):
            assert status["tokens"][-1] == use and "last words" in status["crashes"][-1]["log"]
            assert [one["token"] for one in status["workers"] if one["lease"]] == ["vision"]
        assert [token["name"] for token in box.status()["tokens"]] == ["", "ci", "vision"]
        assert (vision.status()["steps"], vision.status()["deaths"]) == (steps[0], 1)
        for seen in (metrics(vision), metrics(operator)):
            names = ("workers", "snapshots", "waiting_acquires", "max_workers")
            assert [seen[f"farm_token_{name}", "vision"] for name in names] == [1, 1, 0, 3]
        table = CliRunner().invoke(main, ["status", box.address]).output
        assert ["vision", "1", "3", "1", "0"] in [line.split() for line in table.splitlines()]

        for status in (ci.status(), ci.page_status()):
            assert (status["workers"], status["crashes"]) == ([], []) and "vision" not in repr(status)
            assert not any(status[name] for name in ("leases", "snapshots", "steps", "deaths", "acquires"))
        assert not any(rate for _, rate in ci.page_status()["history"])
        assert {key for key, value in metrics(ci).items() if value} == {
            ("farm_capacity",),
            ("farm_max_snapshots",),
        }
        dead = vision.status()["crashes"][-1]["worker"]
        assert "last words" in vision.call("logs", worker=dead) and ci.call("logs", worker=dead) is None
    assert "token=vision" in box.log and vision.token not in box.log


def test_forks_and_snapshots_count_towards_the_quota(team):
    ci = team("ci", "--max-workers", 3)
    assert [ci.call("offer")[name] for name in ("capacity", "room")] == [3, 3]
    with farm_client.make("Plain-v0", ci.address, acquire_timeout=0.3) as env:
        env.reset()
        twins = env.fork(2)
        assert ci.use() == (3, 0, 0)
        for call in (env.snapshot, env.fork, twins[0].snapshot):
            with pytest.raises(LimitExceeded, match="of the token ci is 4, and the limit is 3"):
                call()
        twins[0].close(), twins[1].close()
        kept, other = env.snapshot(keep=60), env.snapshot()
        assert ci.call("offer")["room"] == 0
        with pytest.raises(LimitExceeded):
            env.snapshot()
        with pytest.raises(FarmFull, match="quota of 3, and holds 1 worker and 2 snapshots"):
            farm_client.make("Plain-v0", ci.address, acquire_timeout=0)
        with pytest.raises(FarmFull, match="quota of 3"):
            farm_client.resume(kept)
        env.restore(kept)
        other.close()
        farm_client.resume(kept).close()
        with pytest.raises(FarmFull, match="can never fit"):
            farm_client.make_vec("Plain-v0", 4, ci.address, envs_per_worker=1)


def test_a_vector_in_the_middle_of_a_move_is_copied_within_the_same_quota(serve):
    box = serve("--recycle-resets", 2)
    ci, limits = Team(box, "ci", "--max-workers", 2), [{"max_episode_steps": limit} for limit in (5, 40)]
    options = {"env_kwargs": limits, "envs_per_worker": 2, "acquire_timeout": 10}
    with farm_client.make_vec("Pendulum-v1", 2, ci.address, **options) as envs:
        envs.reset(seed=0)
        for _ in range(15):
            envs.step([[0.0]] * 2)
        with envs.snapshot() as snapshot:
            assert len(copying.ids(snapshot._parts)) == 2
            with pytest.raises(LimitExceeded, match="is 3, and the limit is 2"):
                envs.snapshot()
        with envs.fork()[0] as twin:
            assert (twin.step([[1.0]] * 2)[0] == envs.step([[1.0]] * 2)[0]).all()


def test_a_token_at_its_quota_is_still_replayed_from_snapshots(team):
    ci, options = team("ci", "--max-workers", 4), {"on_crash": "replay", "journal_bytes": 20_000}

    def kill_one(step):
        if step == 60:
            assert ci.status()["replay_snapshots"] >= 4 and ci.use() == (4, 0, 0)
            ci.kill_worker()

    with farm_client.make_vec("Pendulum-v1", 4, ci.address, envs_per_worker=1, **options) as envs:
        play_alike(envs, sync("Pendulum-v1", 4), 90, before_step=kill_one)
    assert ci.status()["deaths"] == 1


def test_the_token_that_holds_least_gets_the_next_worker(box, team):
    vision, ci, capped = team("vision"), team("ci"), team("capped", "--max-workers", 1)
    held = vision.lease("most", 5), capped.lease("one")
    with ThreadPoolExecutor() as threads:
        waits = []
        for one in (capped, vision, ci):
            waits.append(threads.submit(one.lease, "waits"))
            wait_until(lambda: box.status()["waiting"] == len(waits))
        vision.call("release", id=held[0][0]["lease"])
        assert waits[2].result() and [one.use()[2] for one in (capped, vision)] == [1, 1]
        capped.remove()
        with pytest.raises(AuthError, match="removed"):
            waits[0].result()
        assert waits[1].result()


def test_the_worker_refuses_code_to_a_token_without_the_right(team, tmp_path):
    vision, ci, mark = team("vision", "--allow-code"), team("ci"), tmp_path / "ran"
    (tmp_path / "mine.py").write_text("")
    policy = farm_client.Policy(lambda seen: security_envs.touch(mark) and seen * 0)
    refused = pytest.raises(NotAllowed, match=r"The token ci may not run code|needs a token added with")
    with refused:
        farm_client.make(lambda: security_envs.touch(mark), ci.address)
    for options in ({"py_modules": [tmp_path / "mine.py"]}, {"wrappers": [lambda env: mark.touch() or env]}):
        with refused:
            farm_client.make("Probe-v0", ci.address, **options)
    with refused:
        ci.call("upload", digest="0" * 64, size=1, key="k", offset=0, data="")
    with farm_client.make("Probe-v0", ci.address) as env, env.fork()[0] as twin:
        for one in (env, twin):
            with refused:
                one.apply(lambda env: mark.touch())
            with refused:
                one.get_wrapper_attr("_private")
    with farm_client.make_vec("Probe-v0", 1, ci.address) as envs, refused:
        envs.reset()
        envs.rollout(policy, 1)
    assert not mark.exists()
    with farm_client.make(lambda: security_envs.touch(mark), vision.address) as env:
        assert mark.exists() and env.apply(lambda env: env.unwrapped._private) == 2


def test_uploads_are_kept_apart_and_go_with_their_token(box, team, tmp_path):
    vision, ci = team("vision", "--allow-code"), team("ci", "--allow-code")
    (tmp_path / "mine.py").write_text("")
    with farm_client.make("Probe-v0", vision.address, py_modules=[tmp_path / "mine.py"]) as env:
        folder = env.apply(lambda env: os.path.dirname(__import__("mine").__file__))
    start = {"digest": os.path.basename(folder), "size": 99, "key": "k", "offset": 0, "data": ""}
    assert [one.call("upload", **start) for one in (vision, ci, box)] == [99, 0, 0]
    assert [one.call("upload", **start | {"data": "AAAA"}) for one in (ci, box)] == [3, 3]
    vision.remove()
    wait_until(lambda: not os.path.exists(folder))


def test_a_kept_worker_serves_its_first_token_only(box, team):
    vision, ci, seen = team("vision"), team("ci"), []
    for number, one in enumerate((vision, ci, Team(box), vision, ci)):
        with farm_client.make("Probe-v0", one.address) as env:
            seen.append((one.pid_of(env), env.get_wrapper_attr("public")))
            env.set_wrapper_attr("public", 10 + number)
    pids, values = zip(*seen, strict=True)
    assert values == (1, 1, 1, 10, 11) and len(set(pids)) == 3


def test_removing_a_token_ends_all_that_it_has_and_its_name_brings_nothing_back(box, team):
    vision, ci = team("vision"), team("ci")
    with contextlib.ExitStack() as stack:
        env, others = (stack.enter_context(farm_client.make("Plain-v0", one.address)) for one in (vision, ci))
        proxy = stack.enter_context(vision.proxy())
        lease = proxy.acquire("Plain-v0")
        env.reset(), others.reset()
        snapshot, workers = env.snapshot(keep=600), vision.held()
        assert "ends its leases" in vision.remove()
        again = team("vision")

        for call in (proxy.ping, lambda: proxy.reset(lease), lambda: proxy.acquire("Plain-v0")):
            with pytest.raises(PermissionError, match="has removed this token"):
                call()
        wait_until(lambda: not any(is_alive(one["pid"]) for one in workers))
        wait_until(lambda: not box.processes("snapshots"))
        with pytest.raises(LeaseLost, match="has removed this token"):
            env.step(0)
        with pytest.raises(AuthError):
            vision.call("ping")
        assert vision.get("/status")[0] == 401

        assert again.use() == (0, 0, 0) and again.call("logs", worker=workers[0]["name"]) is None
        with pytest.raises(SnapshotLost):
            farm_client.resume(snapshot, again.address)
        others.step(0)


def test_a_damaged_file_of_tokens_ends_no_lease(box, team):
    ci, path = team("ci"), box.state / "tokens.json"
    with farm_client.make("Plain-v0", ci.address) as env:
        good = path.read_bytes()
        path.write_bytes(good[:-5])
        try:
            assert ci.use() == (1, 0, 0) and box.log.count("tokens not read") == 1
            env.reset()
        finally:
            path.write_bytes(good)
