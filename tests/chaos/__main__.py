"""Trains beside a local twin while faults strike the farm, the network and the trainer, often at once.

The run is split into parts, each with a trainer and farms of its own. The seed fixes the faults and their
order, but not the very moment at which each lands.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

from chaos.trainers import TRAINERS


def run_part(name, seed, faults, verbose):
    command = [sys.executable, "-m", "chaos.part", name, str(seed), str(faults), str(int(verbose))]
    part = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if part.returncode:
        print(f"FAILED: scripts/chaos --trainer {name} --seed {seed} --faults {faults} --parts 1", flush=True)
        return None
    report = json.loads(part.stdout.splitlines()[-1])
    print(f"{name}, seed {seed}: {faults} faults in {report['transitions']:,} transitions", flush=True)
    return report


def summarise(reports, failed):
    counts, seconds = Counter(), defaultdict(list)
    for report in reports:
        counts.update(report["counts"])
        for kind, own in report["seconds"].items():
            seconds[kind] += own
    faults, transitions, excused = (
        sum(one[key] for one in reports) for key in ("faults", "transitions", "excused")
    )
    print(f"\n{failed} parts FAILED. In the {len(reports)} that passed:" if failed else "")
    print(f"{faults:,} faults in {transitions:,} transitions: 0 lost, repeated or different.")
    print(
        f"{excused} runs ended as documented: after two deaths in one burst, or the loss of their snapshot."
    )
    print("0 processes and 0 descriptors left.\n")
    print("| Fault | Count | Median time to recover, when alone |\n|---|--:|--:|")
    for kind, count in sorted(counts.items(), key=lambda item: (item[0].startswith("("), -item[1])):
        print(
            f"| {kind} | {count} | {f'{statistics.median(seconds[kind]):.2f} s' if seconds[kind] else ''} |"
        )


def main():
    parser = argparse.ArgumentParser("scripts/chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the first part; the next has the next")
    parser.add_argument("--faults", type=int, default=160, help="in all")
    parser.add_argument("--parts", type=int, default=len(TRAINERS), help="the trainers take turns")
    parser.add_argument("--trainer", choices=TRAINERS, help="only this one")
    parser.add_argument("--jobs", type=int, default=3, help="parts that run at once")
    parser.add_argument("--verbose", action="store_true", help="show each fault, and what the client logs")
    arguments = parser.parse_args()
    names = [arguments.trainer] if arguments.trainer else list(TRAINERS)
    share, rest = divmod(arguments.faults, arguments.parts)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        parts = [
            pool.submit(
                run_part, names[n % len(names)], arguments.seed + n, share + (n < rest), arguments.verbose
            )
            for n in range(arguments.parts)
        ]
    reports = [part.result() for part in parts]
    summarise([*filter(None, reports)], failed := reports.count(None))
    if failed:
        sys.exit(f"{failed} of {len(reports)} parts failed.")


main()
