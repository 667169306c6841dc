import argparse
import importlib
import pkgutil

import benchmarks
from benchmarks import report
from benchmarks.harness import Bench

SHARED = {"__main__", "harness", "contestants", "floor", "light_env", "report"}


def main() -> None:
    suites = [
        module.name for module in pkgutil.iter_modules(benchmarks.__path__) if module.name not in SHARED
    ]
    parser = argparse.ArgumentParser("scripts/bench")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"default: {', '.join(suites)}")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=0.2, help="of each contestant in each round")
    parser.add_argument("--write", action="store_true", help="put the results in the manual")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(suites):
        parser.error(f"there is no suite {', '.join(sorted(unknown))}; choose from {', '.join(suites)}")
    for suite in args.suites or suites:
        bench = Bench(args.rounds, args.seconds)
        importlib.import_module(f"benchmarks.{suite}").run(bench)
        if args.write:
            report.write(suite, bench.rows)


if __name__ == "__main__":
    main()
