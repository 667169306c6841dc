"""Step times, rates, memory and being stuck, of real workers. No bound here needs a quiet box."""

import json
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

import farm_client
from farm.cli import main
from farm.daemon.rpc import status
from farm.worker.process import status_block
from harness import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def box(serve_module):
    return serve_module("--http", 0, "--import", "watched", "--allow-code", "--workers", 3)


def worker_of(box, env):
    (worker,) = [one for one in box.held() if env.lease_id.startswith(one["lease"])]
    return worker


def table(box, *flags):
    return CliRunner().invoke(main, ["status", box.address, *flags]).output


def metrics(box):
    families = text_string_to_metric_families(box.get("/metrics")[1].decode())
    return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}


@pytest.mark.parametrize("how", ["rollout", "step_many", "evaluate"])
def test_a_call_of_many_steps_has_its_step_time_while_it_runs_and_without_the_policys(how, box, tmp_path):
    def think(observations):
        time.sleep(0.1)
        return np.zeros(len(observations), np.int64)

    def play():
        if how == "evaluate":
            chunks = lambda seen: np.zeros((len(seen), 8), np.int64)  # noqa: E731
            return farm_client.evaluate(envs, chunks, seeds=[0], chunk=8, max_steps=8)
        return envs.rollout(farm_client.Policy(think), 8) if how == "rollout" else envs.step_many([0] * 8)

    arguments = {"address": box.address, "gate": str(tmp_path / "go"), "gate_at": 5}
    envs = farm_client.make("Paced-v0", **arguments) if how == "step_many" else None
    envs = envs or farm_client.make_vec("Paced-v0", 1, **arguments)
    with ThreadPoolExecutor() as threads, envs:
        envs.reset(seed=0)
        began, call = time.monotonic(), threads.submit(play)
        try:
            wait_until((tmp_path / "go.reached").exists)
            (worker,) = [one for one in box.held() if one["steps"] == 5]
            at_most = time.monotonic() - began - 0.6 * (how == "rollout")
            scraped = metrics(box)["farm_worker_step_seconds_total", str(worker["slot"])]
        finally:
            (tmp_path / "go").touch()
        call.result()
    assert 5 * 0.02 <= worker["step_seconds"] == scraped <= at_most
    assert 0.01 < worker["step_time"] <= at_most


def test_the_command_the_page_and_the_metrics_have_the_same_rates(box):
    def agree():
        env.step_many([0] * 3)
        (command,) = json.loads(table(box, "--json"))["farms"]
        page, scraped = json.loads(box.get("/status")[1]), metrics(box)
        names = ("farm_worker_steps_per_second", slot), ("farm_worker_step_time_seconds", slot)
        figures = {tuple(scraped[name] for name in (("farm_steps_per_second",), *names))}
        for farm in (command, page):
            (row,) = [one for one in farm["workers"] if str(one["slot"]) == slot]
            figures.add((farm["steps_per_second"], row["steps_per_second"], row["step_time"]))
        return len(figures) == 1 and all(*figures)  # unless a reading fell between them

    with farm_client.make("Paced-v0", box.address) as env:
        env.reset()
        slot = str(worker_of(box, env)["slot"])
        wait_until(agree, 90)


def test_memory_counts_a_workers_processes_and_their_shared_pages_once(box):
    def mebibytes():
        return worker_of(box, env)["total_memory"] >> 20

    with farm_client.make("Plain-v0", box.address) as env:
        alone = mebibytes()
        env.call("start_simulator", 200)
        wait_until(lambda: mebibytes() >= 200, 120)
        worker = worker_of(box, env)
        assert worker["total_memory"] >> 20 < alone + 300 and worker["memory"] >> 20 < alone + 50
        assert metrics(box)["farm_worker_total_memory_bytes", str(worker["slot"])] >= 200 << 20
        assert int(re.search(rf"{worker['name']} .* (\d+)MiB", table(box))[1]) >= 200


def test_a_hung_constructor_and_a_frozen_worker_are_listed_first_as_stuck(box, tmp_path):
    def states():
        return [*re.findall(r"^w\w{8} +\w{8} +\S+ +\S+ +([a-z]+(?: [a-z]+)?)", table(box), re.MULTILINE)]

    with (
        ThreadPoolExecutor() as threads,
        farm_client.make("Plain-v0", box.address) as healthy,
        farm_client.make("Plain-v0", box.address) as frozen,
    ):
        hangs = {"gate": str(tmp_path / "go"), "call_timeout": 300}
        building = threads.submit(farm_client.make, "Paced-v0", box.address, **hangs)
        os.kill(pid := box.pid_of(frozen), signal.SIGSTOP)
        try:
            wait_until(lambda: worker_of(box, frozen)["stuck"])
            wait_until(lambda: sorted(states()[:2]) == ["stuck", "stuck starting"], 55)
            wait_until(lambda: states()[2:] == ["held"])  # as long at rest, and yet not frozen
            assert metrics(box)["farm_worker_stuck", str(worker_of(box, frozen)["slot"])] == 1
        finally:
            os.kill(pid, signal.SIGCONT)
            (tmp_path / "go").touch()
            building.result().close()
        healthy.reset(), frozen.reset()
        wait_until(lambda: not any(one["stuck"] for one in box.held()))


def test_a_worker_that_has_not_looked_at_its_stream_for_long_is_frozen_though_not_stopped():
    block = status_block.Status(attached=1, quiet_since=time.monotonic() - 1000)
    block.awake = block.quiet_since
    assert status._is_frozen(block)
    block.awake += 2000
    assert not status._is_frozen(block)
