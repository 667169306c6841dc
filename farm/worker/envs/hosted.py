"""One env in a worker, and where it stands between reset, episode, ending and crash."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gymnasium

from farm.worker import permissions
from farm.worker.config import Config
from farm.worker.envs import checkpoint, known
from farm.worker.envs.native import NativeEnv
from farm.worker.process.recycling import Wear
from farm_client.protocol.messages import Autoreset, Notes
from farm_client.protocol.values import Opaque, copy_of, dumps, loads, with_stand_ins

Step = tuple[Any, ...]
_NO_OUTCOME: Step = (0.0, False, False, {})


class Parked(Exception):
    """The env has stopped before a reset, to go on in another worker."""


@dataclass
class Context:
    """What the envs of one lease share."""

    wear: Wear
    config: Config
    autoreset: Autoreset = "Disabled"
    track: bool = False
    with_globals: bool = False  # one env has the process, and so its global generators, to itself
    replaying: bool = False
    notes: Notes | None = None
    reported: set[str] = field(default_factory=set)

    def note(self) -> Notes:
        if self.notes is None:
            self.notes = Notes()
        return self.notes

    def travelling(self, info: Any) -> Any:
        return with_stand_ins(info, "info", self._report)

    def _report(self, path: str, stand_in: Opaque) -> None:
        if path not in self.reported and len(self.reported) < 100:
            self.reported.add(path)
            self.note().warnings.append(
                f"{path} has the type {stand_in.type_name}, which cannot travel, so it arrives as a "
                "farm_client.Opaque with its repr."
            )


class Hosted:
    """`step` is always what the next step has to do, so a batch's loop has no cases to tell apart."""

    def __init__(self, env: gymnasium.Env[Any, Any], place: int, context: Context) -> None:
        self.env = env
        self.place = place
        self.exact = known.is_exact(env)
        self.here = True  # False while another worker has it, or a replay has not reached it
        self.attributes: set[str] = set()
        self.digest = 0
        self.last: Step | None = None
        self.step: Callable[[Any], Step] = self._refuse
        self._context = context
        self._parked = False
        self._has_checks = self.exact  # that its steps may yet be led past
        self._play: Callable[[Any], Step] = self._play_tracked if context.track else env.step

    def reset(self, seed: int | None, options: Any, outcome: Step = _NO_OUTCOME) -> Step:
        """As a step: the first observation, with the reward, flags and info of `outcome`."""
        context = self._context
        if not context.replaying and context.wear.is_due(self.place):
            outcome = (*outcome[:3], context.travelling(outcome[3]))
            context.note().suspended[self.place] = self._checkpoint(reset=(seed, options), outcome=outcome)
            self.here, self._parked = False, True
            raise Parked
        return self._reset(seed, options, outcome, announce=self.exact)

    def end_episode(self, step: Step) -> Step:
        """What a batch gives for a step that ended the episode."""
        mode = self._context.autoreset
        if mode != "SameStep":
            self.step = self._autoreset if mode == "NextStep" else self._refuse
            return step
        observation, reward, terminated, truncated, info = step
        # A copy, since the reset may write into the same buffers.
        final = {"final_obs": copy_of(observation), "final_info": copy_of(info)}
        return self.reset(None, None, (reward, terminated, truncated, final))

    def as_filler(self, step: Step) -> Step:
        """The step that stands for an autoreset."""
        return self.env.filler(step[0], step[4], truncated=False) if isinstance(self.env, NativeEnv) else step

    def arrive(self, data: bytes) -> Step:
        """Runs the reset before which the env parked, here or in an earlier worker."""
        saved, stayed = loads(data), self._parked
        if not stayed:
            self._restore_state(saved["state"])
        self.here, self._parked = True, False
        seed, options = saved["reset"]
        return self._reset(seed, options, saved["outcome"], announce=self.exact or not stayed)

    def restore(self, data: bytes) -> None:
        saved = loads(data)
        self._restore_state(saved["state"])
        self.digest = 0
        if "lost" in saved:
            self._mark_lost(saved["lost"])
        if "reset" in saved:
            seed, options = saved["reset"]
            self._reset(seed, options, _NO_OUTCOME, announce=False)

    def lose(self, attributes: dict[str, Any], seen: tuple[Any, bool] | None) -> None:
        """Its episode died with another worker. If it was `seen`, its next step is the truncation."""
        self._restore_state({"attributes": attributes})
        self._mark_lost(seen)
        self.announce(lost=seen)

    def announce(self, **what_follows: Any) -> None:
        """Gives the holder a checkpoint, from which a replay would start."""
        self.digest = 0
        if self._context.track and not self._context.replaying:
            self._context.note().checkpoints[self.place] = self._checkpoint(**what_follows)

    def _checkpoint(self, **what_follows: Any) -> bytes:
        with_globals = self._context.with_globals and not self.exact
        state = checkpoint.take(self.env, self.attributes, with_globals=with_globals)
        return dumps({"state": state, **what_follows})

    def _restore_state(self, state: dict[str, Any]) -> None:
        for name in state["attributes"]:  # a checkpoint has been through the client's hands
            permissions.check_attribute(self._context.config, name)
        checkpoint.restore(self.env, state)
        self.attributes |= state["attributes"].keys()

    def _reset(self, seed: int | None, options: Any, outcome: Step, *, announce: bool) -> Step:
        context = self._context
        if announce and context.track:
            self.announce(reset=(seed, options))
        context.wear.count_reset(self.place)
        observation, info = self.env.reset(seed=seed, options=options)
        if self._has_checks:
            self._has_checks = known.pass_spent_checks(self.env)
        if context.track:
            self.digest = checkpoint.after_reset(self.digest, observation, self.env)
        reward, terminated, truncated, final = outcome
        self.step = self._play
        self.last = observation, reward, terminated, truncated, {**final, **info} if final else info
        return self.last

    def _mark_lost(self, seen: tuple[Any, bool] | None) -> None:
        self.here, self.step, self.last = True, self._refuse, None
        if seen is not None:
            observation, ended = seen
            self.last = observation, 0.0, False, ended, {}
            if ended and self._context.autoreset != "SameStep":  # no episode was under way
                self.end_episode(self.last)
            else:
                self.step = self._truncate

    def _play_tracked(self, action: Any) -> Step:
        step = self.env.step(action)
        self.digest = checkpoint.after_step(self.digest, step)
        return step

    def _autoreset(self, action: Any) -> Step:
        return self.as_filler(self.reset(None, None))

    def _truncate(self, action: Any) -> Step:
        assert self.last
        if isinstance(self.env, NativeEnv):
            self.step = self._autoreset
            return self.env.filler(self.last[0], {"env_crashed": True}, truncated=True)
        self.step = self._refuse
        return self.last[0], 0.0, False, True, {"env_crashed": True}

    def _refuse(self, action: Any) -> Step:
        raise gymnasium.error.ResetNeeded("Cannot call env.step() before calling env.reset()")
