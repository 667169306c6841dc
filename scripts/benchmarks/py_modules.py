"""What `py_modules` adds to a `make`, once the farm has the files."""

import os
import shutil
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import farm
import farm_client
from benchmarks.harness import Bench

FILES, FILE_BYTES = 200, 100_000
NONE = "the same package installed on the box"


def run(bench: Bench) -> None:
    with tempfile.TemporaryDirectory() as folder:
        sent, installed = (write_package(Path(folder, side)) for side in ("trainer", "box"))
        environment = {
            "XDG_CACHE_HOME": folder,  # where the client keeps its archives
            "PYTHONPATH": os.pathsep.join([str(installed.parent), os.environ.get("PYTHONPATH", "")]),
        }
        with mock.patch.dict(os.environ, environment), farm.local() as local:
            make = partial(farm_client.make, "mine:Light-v0", local.address)
            makers = {"sent": partial(make, py_modules=[sent]), NONE: make}
            first = milliseconds(makers["sent"])
            costs: dict[str, list[float]] = {name: [] for name in makers}
            for number in range(bench.rounds):
                for name in list(makers)[:: -1 if number % 2 else 1]:
                    costs[name].append(statistics.median(milliseconds(makers[name]) for _ in range(3)))
    size = f"{FILES * FILE_BYTES // 10**6} MB"
    bench.cost(f"`make` with {size} of unchanged `py_modules`", costs, "sent", NONE, "ms", 1.5)
    bench.figure("The first such `make`, which packs and sends the files", first, "ms")


def write_package(parent: Path) -> Path:
    (package := parent / "mine").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("light_env.py"), package / "__init__.py")
    for number in range(FILES):
        (package / f"level_{number}.bin").write_bytes(os.urandom(FILE_BYTES))
    return package


def milliseconds(make: Any) -> float:
    time.sleep(0.05)  # the last env's worker has been dealt with by then
    start = time.perf_counter()
    with make():
        return 1e3 * (time.perf_counter() - start)
