"""`farm bench` tries rollouts too, with whichever kind of policy the farm takes."""

import re

import pytest

from harness import run_farm

pytestmark = pytest.mark.slow


def bench(env, address):
    result = run_farm("bench", env, address, "--envs", 2, "--seconds", 0.02)
    assert result.returncode == 0, result.stderr
    return result.stdout


def check_that_it_names_the_fastest_rollout(output):
    rows = re.findall(r"^rollout, (.*?) {2,}([\d,]+) ", output, re.MULTILINE)
    rates = {settings: int(rate.replace(",", "")) for settings, rate in rows}
    assert list(rates) == ["num_envs=2", "num_envs=2, compress=False", "num_envs=2, envs_per_worker=1"], (
        output
    )
    named = re.search(r"policy on the farm, at [\d.]+x that speed: make_vec\(.*?, (.*)\)\.rollout\(", output)
    assert rates[named[1]] == max(rates.values()) > 0


def test_on_a_farm_that_allows_code(address):
    check_that_it_names_the_fastest_rollout(bench("CartPole-v1", address))


def test_on_a_farm_that_takes_only_models(serve):
    pytest.importorskip("onnxruntime")
    box = serve("--workers", 4)
    for env in ("CartPole-v1", "Pendulum-v1"):
        check_that_it_names_the_fastest_rollout(bench(env, box.address))


def test_a_farm_that_takes_neither_gets_the_remedy_and_the_other_rows(serve, tmp_path):
    (tmp_path / "onnxruntime.py").write_text("raise ModuleNotFoundError(name='onnxruntime')")
    box = serve("--workers", 4, environment={"PYTHONPATH": str(tmp_path)})
    output = bench("CartPole-v1", box.address)
    assert re.search(r"Rollouts were not measured\. .*onnx", output), output
    assert "Best with exact results" in output and "policy on the farm" not in output
