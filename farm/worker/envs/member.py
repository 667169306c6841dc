"""One env of a group, and its phase between reset, episode, recycle and crash."""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium
import numpy as np

from farm.worker import permissions
from farm.worker.envs import checkpoint, event_loop, known_envs
from farm.worker.envs.kinds.agent_envs import validates
from farm.worker.envs.kinds.interface import Simulator, Step
from farm.worker.envs.lease_state import LeaseState
from farm.worker.policies.policy_state import Memory
from farm.worker.process import working_folder
from farm_client.protocol.messages import parse
from farm_client.protocol.records import Named, without_names
from farm_client.protocol.values import copy_of, dumps, loads, with_arrays


class Phase(enum.Enum):
    """What the env's next step does."""

    UNSTARTED = enum.auto()  # raises ResetNeeded
    RUNNING = enum.auto()  # steps the env
    ENDED = enum.auto()  # resets it, under next-step autoreset
    LOST = enum.auto()  # truncates the episode, which died with another worker
    # In these the env is absent: requests pass it over.
    VACANT = enum.auto()  # built, and waiting for LOAD_CHECKPOINTS, LOSE or CONTINUE
    SUSPENDED = enum.auto()  # stopped before a reset, to continue in a successor or here
    AHEAD = enum.auto()  # restored from a checkpoint that the replay has not reached yet


# Looking a member up on its class is slow before Python 3.12.
_RUNNING, _ENDED = Phase.RUNNING, Phase.ENDED
_ABSENT = (Phase.VACANT, Phase.SUSPENDED, Phase.AHEAD)
_NO_OUTCOME: Step = (0.0, False, False, {})
_AS_BUILT = ("spec", "metadata", "render_mode", "observation_space", "action_space")
_last_of = operator.attrgetter("last")


class Absent(Exception):
    """The env has no result for this request, and has not failed either."""


class Member:
    def __init__(self, simulator: Simulator, index: int, lease: LeaseState, *, vacant: bool) -> None:
        self.simulator = simulator
        self.env = env = simulator.env
        self.index = index
        self.carryover = simulator.carryover
        self.phase = Phase.VACANT if vacant else Phase.UNSTARTED
        self.digest = 0
        self.last: Step | None = None  # of a reset or a batch, for a reset whose mask leaves this env out
        self._lease = lease
        self._phase_when_back = Phase.UNSTARTED  # from being absent
        self._told_of_starting_over = False  # by this worker or, across recycles, an earlier one
        self._memory: Memory | None = None  # of a policy that runs here
        self._policy_seed: int | None = None  # for that memory, which most envs never need
        self._steps_played = 0  # of a rollout, before the checkpoint that this env was restored from
        self._has_had_episode = False  # since its last checkpoint
        self._crash_cause = ""  # of the crash that it has not been reset since
        self._lacks_state = False  # that crash took what the holder's resets and calls had done
        self._has_checks = known_envs.is_known(env)  # steps still pass through Gymnasium's checking wrappers
        # The step of an env that is running, which a hot loop calls directly.
        self.play: Callable[[Any], Step] = self._play_tracked if lease.track else env.step
        if working_folder.is_in_use():
            self.play = functools.partial(self._play_in_folder, self.play)
        if not vacant:
            self._send_checkpoint()

    @property
    def present(self) -> bool:
        return self.phase not in _ABSENT

    @property
    def has_ended(self) -> bool:
        """Whether its last step in a batch ended an episode."""
        return bool(self.last and any(self.last[2:4]))

    def step(self, action: Any) -> Step:
        if self.phase is _RUNNING:
            return self.play(action)
        if self.phase is _ENDED:
            observation, _, _, _, info = self.reset(None, None)
            return self.simulator.filler(observation, info, truncated=False)
        if self.phase is Phase.LOST:
            assert self.last
            self.phase = _ENDED if self.simulator.resets_itself else Phase.UNSTARTED
            info = {"env_crashed": True, "crash_cause": self._crash_cause}
            return self.simulator.filler(self.last[0], info, truncated=True)
        if self.phase is Phase.UNSTARTED:
            raise gymnasium.error.ResetNeeded("Cannot call env.step() before calling env.reset()")
        raise Absent

    def reset(self, seed: int | None, options: Any, outcome: Step = _NO_OUTCOME) -> Step:
        """As a step: the first observation, with the reward, flags and info of `outcome`."""
        lease = self._lease
        # A replay asks too, or the memory baseline would be taken after the replayed episodes' leak.
        if lease.recycle_rule.is_due(self.index) and not lease.replaying:
            self._suspend(seed, options, outcome)
            raise Absent
        return self._reset(seed, options, outcome)

    def reset_here(self) -> Step:
        """Even if the worker is due to be replaced, since its wrappers are in the middle of an episode."""
        return self._reset(None, None, _NO_OUTCOME)

    def get(self, name: str) -> Any:
        working_folder.enter(self.index)
        value = checkpoint.get_attribute(self.env, name)
        if not (callable(value) or name in self.carryover.assigned or name.split(".")[-1] in _AS_BUILT):
            self._check_has_state()
        return value

    def assigned(self) -> dict[str, Any]:
        return checkpoint.attribute_values(self.env, self.carryover.assigned)

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A method's result, or the value of any other attribute."""
        tool = self.simulator.tool(name)
        if not callable(value := tool or self.get(name)):
            return value
        if "." in name:  # the operator's wrappers may be there to guard the env
            permissions.check_code(self._lease.config, f"a call of {name!r}, past the wrappers")
        self._check_has_state()
        self.carryover.note_call(name)  # first, since it may change something and then raise
        if tool and self._lease.track:
            return self._call_tracked(tool, args, kwargs)
        return event_loop.awaited(value(*args, **kwargs))

    def apply(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        self._check_has_state()
        working_folder.enter(self.index)
        self.carryover.mark_inexact("a function that you applied")
        return event_loop.awaited(function(self.simulator.as_made(), *args))

    def assign(self, name: str, value: Any, *, force: bool) -> bool:
        working_folder.enter(self.index)
        if was_set := checkpoint.set_attribute(self.env, name, value, force=force):
            self.carryover.note_assignment(name)
        return was_set

    def as_taken(self, action: Any) -> Any:
        """The names of an action's classes are only for an env that names its own."""
        return action if validates(self.env) else without_names(action)

    def policy_memory(self) -> Memory:
        if self._memory is None:
            self._memory = Memory()
            self._memory.seed(self._policy_seed)
        return self._memory

    def take_steps_played(self) -> int:
        played, self._steps_played = self._steps_played, 0
        return played

    def continue_from(self, data: bytes) -> Step:
        """Runs the reset before which the env was suspended, here or in an earlier worker."""
        moved = self.phase is not Phase.SUSPENDED
        self._come_back()
        saved = loads(data)
        if moved:
            self._restore_state(saved["state"])
            self._told_of_starting_over = bool(saved["told_of_starting_over"])
            if saved["started"]:
                self._tell_of_starting_over(saved["state"])
        if saved["warned"]:
            self._lease.note_inexact()
        seed, options = saved["reset"]
        return self._reset(seed, options, saved["outcome"], moved=moved)

    def load_checkpoint(self, data: bytes) -> None:
        self._come_back()
        saved = loads(data)
        self._restore_state(saved["state"])
        self.digest = parse(saved.get("digest", 0), int)
        self._steps_played = parse(saved.get("played", 0), int)
        if "digest" in saved:  # so that the digest runs on, as it did
            self.carryover.mark_inexact("an earlier call")
        if "lost" in saved:
            cause, used = saved.get("crash", ("crashed", True))  # a stored history has none
            self._mark_lost(saved["lost"], cause, used)
        if "reset" in saved:
            seed, options = saved["reset"]
            with self._lease.replay():  # the holder has this checkpoint already
                self._reset(seed, options, _NO_OUTCOME)

    def join_replay(self, reached: bool) -> None:
        """Says whether the replay has reached this env's checkpoint. Until then its calls are not for us."""
        if reached:
            self._come_back()
        elif self.present:
            self._leave(Phase.AHEAD)

    def fail_replay(self) -> None:
        """Its digest will not match, so that the holder gives this replay up."""
        self.digest += 1

    def vacate(self) -> None:
        self._leave(Phase.VACANT)

    def lose(self, attributes: dict[str, Any], seen: tuple[Any, bool] | None, cause: str, used: bool) -> None:
        """Its episode died with another worker. `seen` is the last observation, and whether it was final."""
        self._restore_state({"attributes": attributes, "policy": (None, None)})
        self._mark_lost(seen, cause, used)
        self._send_checkpoint(lost=seen, crash=(cause, used))
        if seen is not None:
            self._tell_of_starting_over(None)

    def _check_has_state(self) -> None:
        if self._lacks_state:
            raise gymnasium.error.ResetNeeded(
                f"The env's state was lost in a crash: its worker {self._crash_cause}. Call reset() first."
            )

    def _tell_of_starting_over(self, state: dict[str, Any] | None) -> None:
        if not self._told_of_starting_over and (warning := self.simulator.starts_over(state)):
            self._told_of_starting_over = True
            self._lease.warn(warning)

    def _suspend(self, seed: int | None, options: Any, outcome: Step) -> None:
        lease = self._lease
        if self._memory:
            self._memory.end_episode()
        self.carryover.check_assignments()
        if lease.holder_expects_exact and not self.carryover.exact:
            lease.note_inexact()
            lease.warn(
                "it is due to move to a new worker. Its generators and the plain attributes that you set "
                f"come along; whatever else {self.carryover.inexact_cause} may have changed starts afresh. "
                "Make such a change with set_wrapper_attr, in the constructor, or after each reset."
            )
        lease.note().unfinished[self.index] = (
            0,
            self._checkpoint(
                reset=(seed, options),
                outcome=(*with_arrays(outcome[:3]), lease.travelling(outcome[3])),
                warned=not lease.holder_expects_exact,
                started=self.last is not None,
                told_of_starting_over=self._told_of_starting_over,
            ),
        )
        self._leave(Phase.SUSPENDED)

    def _leave(self, phase: Phase) -> None:
        self._phase_when_back, self.phase = self.phase, phase

    def _come_back(self) -> None:
        if not self.present:
            self.phase = self._phase_when_back

    def _send_checkpoint(self, **what_follows: Any) -> None:
        """Gives the holder a checkpoint, from which a replay would start."""
        self.digest, self._has_had_episode = 0, False
        if self._lease.track and not self._lease.replaying:
            self._lease.offer_checkpoint(self.index, self._checkpoint(**what_follows))

    def _checkpoint(self, **what_follows: Any) -> bytes:
        with_globals = self._lease.with_globals and not self.carryover.exact
        state = checkpoint.take(self.env, self.carryover.assigned, with_globals=with_globals)
        if self._lease.reward_shape:
            state["reward_shape"] = self._lease.reward_shape
        state["policy"] = self._policy_seed, self._memory and self._memory.save()
        if played := self._lease.steps_played:
            what_follows["played"] = played
        return dumps({"state": state, **what_follows})

    def _restore_state(self, state: dict[str, Any]) -> None:
        for name in state["attributes"]:  # a checkpoint has been through the client's hands
            permissions.check_attribute(self._lease.config, name)
        checkpoint.restore(self.env, state)
        self._policy_seed, memory = parse(state["policy"], tuple[int | None, Any])
        self._memory = None
        if memory:
            self.policy_memory().load(memory)
        if "reward_shape" in state:
            self._lease.learn_reward_shape(parse(state["reward_shape"], tuple[int, ...]))
        for name in state["attributes"]:
            self.carryover.note_assignment(name)

    def _reset(self, seed: int | None, options: Any, outcome: Step, *, moved: bool = False) -> Step:
        lease = self._lease
        if lease.track:
            if self.carryover.assigned:
                self.carryover.check_assignments()
            if self.carryover.exact or moved:
                self._send_checkpoint(reset=(seed, options))
            elif self._has_had_episode and not lease.replaying:
                # It may lack what the env keeps across episodes, so the holder falls back on it last.
                lease.note().episodes[self.index] = self._checkpoint(
                    reset=(seed, options), digest=self.digest
                )
            self._has_had_episode = True
        lease.recycle_rule.count_reset(self.index)
        # Its own deadline. Meanwhile the clock stops for the other envs' steps in the same request.
        left = lease.progress.renew()
        try:
            working_folder.enter(self.index)
            observation, info = self.env.reset(seed=seed, options=options)
        finally:
            lease.progress.renew(left)
        if type(seed) is int and seed >= 0:
            self._memory, self._policy_seed = None, seed
        elif self._memory:
            self._memory.end_episode()
        if self._has_checks:
            self._has_checks = known_envs.pass_spent_checks(self.env)
        if lease.track:
            self.digest = checkpoint.after_reset(self.digest, observation, self.env)
        reward, terminated, truncated, final = outcome
        self.phase, self._lacks_state = _RUNNING, False
        self.last = observation, reward, terminated, truncated, {**final, **info} if final else info
        return self.last

    def _end_episode(self, step: Step) -> Step:
        """What a batch gives for a step that ended the episode."""
        mode = self._lease.autoreset
        if mode != "SameStep":
            self.phase = _ENDED if mode == "NextStep" else Phase.UNSTARTED
            return step
        observation, reward, terminated, truncated, info = step
        if type(observation) is not np.ndarray:
            observation = with_arrays(observation)
        # Copies, since the reset may write into the same buffers.
        final = {"final_obs": copy_of(observation), "final_info": copy_of(info)}
        return self.reset(None, None, (copy_of(reward), terminated, truncated, final))

    def _mark_lost(self, seen: tuple[Any, bool] | None, cause: str, used: bool) -> None:
        self.phase, self.last = Phase.UNSTARTED, None
        self._crash_cause, self._lacks_state = cause, used
        if seen is not None:
            observation, ended = seen
            self.last = observation, 0.0, False, ended, {}
            if ended and self._lease.autoreset != "SameStep":  # no episode was under way
                self._end_episode(self.last)
            else:
                self.phase = Phase.LOST

    def _call_tracked(self, tool: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            result = event_loop.awaited(tool(*args, **kwargs))
        except Exception as error:
            self.digest = checkpoint.after_tool(self.digest, type(error).__name__)
            raise
        self.digest = checkpoint.after_tool(self.digest, (result,))
        return result

    def _play_in_folder(self, play: Callable[[Any], Step], action: Any) -> Step:
        working_folder.enter(self.index)
        return play(action)

    def _play_tracked(self, action: Any) -> Step:
        step = self.env.step(action)
        self.digest = checkpoint.after_step(self.digest, step)
        return step


def step_each(
    envs: list[Member], actions: Iterable[Any], lease: LeaseState
) -> tuple[list[Step], list[Member]]:
    """Steps packed envs, with autoresets. Returns the steps, and the envs that have one."""
    status, running = lease.status, _RUNNING
    missing = []
    if Named.in_use:
        actions = [env.as_taken(action) for env, action in zip(envs, actions, strict=True)]
    for env, action in zip(envs, actions, strict=True):
        status.index = env.index
        try:
            # `step` would do for all, but its call is 3% of a cheap env's step.
            step = env.play(action) if env.phase is running else env.step(action)
            _, _, terminated, truncated, _ = step
            env.last = env._end_episode(step) if terminated or truncated else step
        except Absent:
            missing.append(env)
        except Exception as error:
            lease.fail(error, env.index)
            missing.append(env)
    if missing:
        envs = [env for env in envs if env not in missing]
    if lease.replaying:
        status.replayed_steps += len(envs)
    else:
        status.steps += len(envs)
    return [*map(_last_of, envs)], envs


def digests_of(envs: list[Member]) -> list[int | None]:
    return [None if env.phase in _ABSENT else env.digest for env in envs]
