"""Runs each target in a process of its own, since libFuzzer ends the process when it is done."""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from fuzzing.targets import TARGETS

FINDINGS = Path("build/fuzz")


def main() -> int:
    parser = argparse.ArgumentParser("scripts/fuzz")
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"default: {', '.join(TARGETS)}")
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--inputs", type=int, default=1_000_000, help="shared among the targets")
    size.add_argument("--short", dest="inputs", action="store_const", const=30_000, help="for CI")
    parser.add_argument("--seed", type=int, default=1, help="0 draws one")
    args = parser.parse_args()
    if unknown := set(args.targets) - set(TARGETS):
        parser.error(f"there is no target {', '.join(sorted(unknown))}; choose from {', '.join(TARGETS)}")
    if args.inputs < 1:
        parser.error("--inputs must be above 0")
    names = args.targets or list(TARGETS)
    FINDINGS.mkdir(parents=True, exist_ok=True)
    counts = [fuzz(name, -(-args.inputs // len(names)), args.seed) for name in names]
    if not all(counts):
        return 1
    print(f"{sum(counts):,} inputs gave nothing but typed errors.")
    return 0


def fuzz(name: str, inputs: int, seed: int) -> int:
    """The number of inputs that ran, or 0 after a finding."""
    with tempfile.TemporaryDirectory() as corpus:
        for number, data in enumerate(TARGETS[name].seeds()):
            Path(corpus, str(number)).write_bytes(data)
        flags = [f"-runs={inputs}", f"-seed={seed}", f"-artifact_prefix={FINDINGS}/{name}-"]
        run = subprocess.run(
            [sys.executable, "-m", "fuzzing.engine", name, *flags, corpus],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
    done = re.search(r"#(\d+)\s+DONE\s+cov: (\d+)", run.stdout)
    if run.returncode or not done:
        print(*run.stdout.splitlines()[-50:], f"{name}: FAILED", sep="\n", flush=True)
        return 0
    print(f"{name}: {int(done[1]):,} inputs, {done[2]} edges", flush=True)
    return int(done[1])


if __name__ == "__main__":
    sys.exit(main())
