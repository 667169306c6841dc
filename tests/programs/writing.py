"""Writes the program of a seed."""

import itertools
import random

from programs.faults import FAULTS
from programs.language import Program
from programs.operations import OPERATIONS
from programs.settings import SETTING, draw_setting


def write(seed):
    chance = random.Random(seed)
    head = draw_setting(chance)
    setting, lines = Program(head, ()).setting, []
    # Swarm testing: a program with few words has them meet more often.
    operations = OPERATIONS.sample(setting, chance, chance.choice([2, 3, 5, 20]))
    faults = FAULTS.sample(setting, chance, chance.choice([1, 2, 3, 20]))
    for _ in range(chance.randint(3, 9)):
        burst = chance.choices(faults, k=chance.choice([0, 0, 0, 0, 1, 1, 1, 1, 2, 3]))
        lines += [word.draw(chance) for word in (*burst, chance.choice(operations))]
    return Program(head, tuple(lines))


def series(first, count, wanted=lambda program: True):
    """The programs of that many seeds, by seed."""
    programs = ((seed, write(seed)) for seed in range(first, first + 1000 * count))
    return dict(itertools.islice((pair for pair in programs if wanted(pair[1])), count))


def read(text):
    return Program.parse(text, {"setting": SETTING, **OPERATIONS, **FAULTS})
