import argparse
import importlib
import os
import pkgutil
import time
from pathlib import Path

import benchmarks
from benchmarks import report
from benchmarks.harness import Bench

SHARED = {
    "__main__",
    "harness",
    "contestants",
    "floor",
    "light_env",
    "many_cores_contestants",
    "many_cores_envs",
    "policy_contestants",
    "report",
    "sb3_learning",
    "unwatched",
}
SUITES = [module.name for module in pkgutil.iter_modules(benchmarks.__path__) if module.name not in SHARED]


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"default: {', '.join(SUITES)}")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=0.2, help="of each contestant in each round")
    parser.add_argument(
        "--write",
        type=Path,
        metavar="RUNS.jsonl",
        help="add the results to this file, and put the worst of its runs in the manual",
    )
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"there is no suite {', '.join(sorted(unknown))}; choose from {', '.join(SUITES)}")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reports to its maker unless this is set
    for suite in args.suites or SUITES:
        print(f"== {suite}", flush=True)
        bench, start = Bench(args.rounds, args.seconds), time.perf_counter()
        importlib.import_module(f"benchmarks.{suite}").run(bench)
        print(f"== {suite} took {time.perf_counter() - start:.0f} s\n", flush=True)
        if args.write:
            report.record(suite, bench.rows, args.write)
            report.write(args.write)
            if bench.curves:
                report.plot(bench.curves)


if __name__ == "__main__":
    main()
