"""What holds for the whole of a program."""

import sys
from dataclasses import dataclass

from programs.clients import CLIENTS
from programs.language import Word

CHOICES = {
    "client": ("single",) * 3 + ("asyncio",) * 3 + ("vector",) * 12 + ("sb3", "pettingzoo", "tools"),
    # A `Walk` that remembers shows its earlier episodes, and a wide one's observations are compressed.
    "env": ("walk",) * 2
    + ("remembering",) * 2
    + ("filed", "wide", "cartpole", "cartpole", "helped", "logged", "nested", "guest"),
    "farm": ("plain",) * 5 + ("recycling",) * 8 + ("tls", "fleet", "fleet"),
    "workers": (1, 1, 2),
    "envs_per_worker": (1, 2, 3, 8, 8),
    "autoreset": ("NextStep", "SameStep"),
    "on_crash": ("replay",) * 4 + ("truncate", "raise"),
    # In bytes for each worker. Such a short one makes it take an automatic snapshot every few calls, or each.
    "journal": (None, 6000, 1000, 1000),
    "quota": (None,) * 5 + (1, 2, 3),  # in multiples of the workers that one env has
    "seed": (0, 1, 2, 3),
}
EXPLORED = ("masked", "steered")  # their policies mask, squash and add noise
CHOICES["env"] += EXPLORED
RUNTIME = "--runtime", f"same={sys.executable}"
FLAGS = {"plain": RUNTIME, "recycling": ("--recycle-resets", 2), "tls": ("--tls",), "fleet": ()}


def flags_for(program):
    """Importing onnx takes a busy box seconds, which is too long for a short timeout or many workers."""
    farm, has_model = program.setting.farm, any(line.arguments.get("onnx") for line in program.lines)
    return FLAGS[farm] + ("--preload", "onnx") * (has_model and (farm == "recycling" or freezes(program)))


def freezes(program):
    """Then its call_timeout is short, or it would mostly wait."""
    return any(line.name == "freeze" for line in program.lines)


@dataclass(frozen=True)
class Setting:
    client: str
    env: str
    workers: int
    envs_per_worker: int
    autoreset: str
    on_crash: str
    journal: int | None
    farm: str
    quota: int | None
    seed: int

    @property
    def envs(self):
        return self.workers * self.envs_per_worker

    @property
    def most_workers(self):
        return self.quota and self.quota * self.workers

    @property
    def movable(self):
        """Whether a checkpoint holds all that its envs keep across episodes, as a new worker needs."""
        return self.env not in ("remembering", "filed")

    @property
    def forkable(self):
        """A fork would share a helper or a guest."""
        return self.env not in ("helped", "guest")

    @property
    def copyable(self):
        """A snapshot stays on its box, so those who need one have no other farm to fail over to."""
        has_history = self.env != "guest" or self.on_crash == "replay"
        return self.farm != "fleet" and self.env != "helped" and has_history

    def offers(self, method):
        return hasattr(CLIENTS[self.client], method)

    def makes_sense(self):
        return (
            (self.envs == 1 or self.client in ("vector", "sb3"))
            and (self.autoreset == "NextStep" or self.client == "vector")
            and (self.env == "walk" or self.client != "pettingzoo")
            and (self.env in ("walk", "remembering") or self.client != "tools")
            and (self.env != "nested" or self.client != "sb3")  # which takes no Dict of actions
            and (self.farm == "plain" or self.client != "sb3")  # so that few lanes import torch
            and (self.movable or self.farm in ("plain", "tls"))
            and (not self.journal or (self.on_crash == "replay" and not self.movable))
            # A guest takes too long to start for a new one every other episode. `renew` moves it too.
            and (self.env != "guest" or (self.envs <= 2 and not self.quota and self.farm == "plain"))
            and (not self.quota or self.copyable)
            and (self.env not in EXPLORED or self.client == "vector")
        )


def setting(**arguments):
    return Setting(**arguments)


SETTING = Word(setting, 1, Setting.makes_sense, CHOICES)


def draw_setting(random):
    """One choice after another, each among those that make sense beside the earlier ones."""
    line = SETTING.line()
    for name, values in CHOICES.items():
        lines = [line.but(**{name: value}) for value in values]
        line = random.choice([one for one in lines if Setting(**one.arguments).makes_sense()])
    return line
