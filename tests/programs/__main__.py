"""Writes random programs, runs each beside a local twin, and shrinks those that fail.

A program fails on a differing bit, a call that does not return, or a process, file or snapshot left behind.
"""

import argparse
import sys
import time
from collections import Counter

from programs.campaign import TESTS, Campaign
from programs.writing import read, series


def parse_arguments():
    parser = argparse.ArgumentParser("scripts/programs", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the first program; the next has the next")
    parser.add_argument("--count", type=int, help="of programs: 100, or 1 with --run")
    parser.add_argument("--having", nargs="+", default=(), metavar="TEXT", help="skip programs without these")
    parser.add_argument("--run", metavar="PROGRAM", help="run this one, as a failure has printed it")
    parser.add_argument("--lanes", type=int, default=8, help="programs that run at once")
    parser.add_argument("--patience", type=float, default=40, help="seconds after which a call hangs")
    parser.add_argument("--shrink", type=float, default=120, help="seconds for each kind of failure")
    parser.add_argument("--checkout", default=TESTS.parent, help="the folder of the envfarm to test")
    return parser.parse_args()


def choose_programs(arguments):
    if arguments.run:
        return dict.fromkeys(range(arguments.count or 1), read(arguments.run))
    texts = arguments.having
    return series(arguments.seed, arguments.count or 100, lambda one: all(text in str(one) for text in texts))


def summarise(outcomes, seconds):
    passed = [outcome for outcome in outcomes if "failure" not in outcome]
    counts, faults = (sum((Counter(one[key]) for one in passed), Counter()) for key in ("counts", "faults"))
    print(f"\n{len(outcomes):,} programs in {seconds:.0f} s, of which {len(outcomes) - len(passed)} failed.")
    print(
        f"Those that passed had {counts.pop('operations', 0):,} operations and {faults.total():,} faults, "
        f"and compared {counts.pop('transitions', 0):,} transitions."
    )
    for title, counter in (("Fault", faults), ("As the manual allows", counts)):
        print(f"\n| {title} | Count |\n|---|--:|")
        for name, count in counter.most_common():
            print(f"| {name} | {count:,} |")


def main():
    arguments = parse_arguments()
    if not (chosen := choose_programs(arguments)):
        sys.exit(f"No program has all of {arguments.having}. Give the text as a failure prints it.")
    seeds, programs = [*chosen], [*chosen.values()]
    outcomes, failures, start = [], {}, time.monotonic()
    with Campaign(arguments.lanes, arguments.patience, arguments.checkout) as campaign:
        for number, outcome in campaign.run(programs):
            outcomes.append(outcome)
            if kind := outcome.get("failure"):
                print(
                    f"Seed {seeds[number]} FAILED ({kind}): {programs[number]}\n{outcome['text']}", flush=True
                )
                failures.setdefault(kind, []).append((programs[number], outcome))
            elif len(outcomes) % 100 == 0:
                print(f"{len(outcomes):,} programs have run.", flush=True)
        seconds = time.monotonic() - start
        for kind, own in failures.items():
            shortest = min(own, key=lambda failure: len(failure[0].lines))
            program, outcome = campaign.shrink(*shortest, arguments.shrink)
            if program is not shortest[0]:
                print(f"\n{outcome['text']}")
            print(f'\nThe shortest that fails ({kind}):\nscripts/programs --run "{program}"', flush=True)
    summarise(outcomes, seconds)
    sys.exit(bool(failures))


main()
