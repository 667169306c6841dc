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
    for _ in range(chance.randint(3, 9)):
        burst = [FAULTS.draw(setting, chance) for _ in range(chance.choice([0, 0, 0, 0, 1, 1, 1, 1, 2, 3]))]
        lines += [*burst, OPERATIONS.draw(setting, chance)]
    return Program(head, tuple(lines))


def series(first, count, wanted=lambda program: True):
    """The programs of that many seeds, by seed."""
    programs = ((seed, write(seed)) for seed in range(first, first + 1000 * count))
    return dict(itertools.islice((pair for pair in programs if wanted(pair[1])), count))


def read(text):
    return Program.parse(text, {"setting": SETTING, **OPERATIONS, **FAULTS})
