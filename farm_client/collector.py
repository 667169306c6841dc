"""`collect`: a thread that keeps envs stepping while the caller learns.

envs.recv -> Cutter -> queue -> the caller
    ^          |
envs.send <- policy
"""

from __future__ import annotations

import logging
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, cast

from gymnasium.vector import AutoresetMode

from farm_client.core.options import positive
from farm_client.policy import Policy
from farm_client.protocol import batches
from farm_client.protocol.errors import FarmError
from farm_client.segments import Cutter, Segment, read_choice
from farm_client.vector import RemoteVectorEnv, Seed

log = logging.getLogger("farm_client")

PolicyLike = Policy | Callable[[Any], Any]

_POLL_SECONDS = 0.02  # how long a slow env can keep the thread from seeing a pause or a close
_CLOSE_SECONDS = 1.0
_in_use: weakref.WeakSet[RemoteVectorEnv] = weakref.WeakSet()


def collect(
    envs: RemoteVectorEnv,
    policy: PolicyLike,
    n_steps: int = 5,
    *,
    seed: Seed = None,
    options: dict[str, Any] | None = None,
    max_queued: int | None = None,
) -> Collector:
    """Resets `envs`, steps them in a background thread, and returns a `Collector` of their steps.

    A plain function as `policy` runs in that thread, on the observations of the first `envs.batch_size` envs
    that are ready. It returns their actions, or the actions and a dict of arrays with a row for each env. A
    `Policy` runs on the farm instead, in rollouts of `n_steps` steps.

    A segment is up to `n_steps` consecutive steps of one env. `seed` and `options` are for the reset.
    Stepping waits while `max_queued` segments are unread, by default two for each env. See
    docs/guide/rollouts.md.
    """
    if not isinstance(envs, RemoteVectorEnv):
        raise TypeError(
            f"collect needs a vector env from farm_client.make_vec, not a {type(envs).__name__}. "
            "Give wrappers to make_vec, which runs them on the farm."
        )
    if envs.autoreset_mode is AutoresetMode.DISABLED:
        raise ValueError(
            "collect needs envs that reset themselves. Use AutoresetMode.NEXT_STEP or SAME_STEP."
        )
    if envs in _in_use:
        raise ValueError("These envs have a collector already. Close that one first.")
    _check_policy(policy)
    n_steps = positive("n_steps", n_steps)
    max_queued = 2 * envs.num_envs if max_queued is None else positive("max_queued", max_queued)
    envs.async_reset(seed=seed, options=options)
    return Collector(envs, policy, n_steps, max_queued)


class Collector:
    """An iterator of `Segment`s, and a context manager. `collect` returns it, and any thread may use it."""

    def __init__(self, envs: RemoteVectorEnv, policy: PolicyLike, n_steps: int, max_queued: int) -> None:
        same_step = envs.autoreset_mode is AutoresetMode.SAME_STEP
        self._envs = envs
        self._cutter = Cutter(envs.single_observation_space, envs.single_action_space, n_steps, same_step)
        self._max_queued, self._n_steps = max_queued, n_steps
        self._lock = threading.RLock()  # guards all that follows
        self._changed = threading.Condition(self._lock)
        self._policy, self._version = policy, 0
        self._queue: deque[Segment] = deque()
        self._working = False  # the thread is in the policy or the envs
        self._paused = False
        self._closed = False
        self._error: BaseException | None = None
        self._error_seen = False
        self._thread = threading.Thread(target=self._run, name="farm-collector", daemon=True)
        self._thread.start()
        _in_use.add(envs)

    @property
    def version(self) -> int:
        """The number of the current policy: 0 at first, and one more with each `set_policy`."""
        return self._version

    def get(self, timeout: float | None = None) -> Segment | None:
        """Returns the next segment. Returns None after `timeout` seconds, or if the collector is closed."""
        return self._take(timeout, iterating=False)  # type: ignore[no-any-return]

    def set_policy(self, policy: PolicyLike) -> int:
        """Uses `policy` from the next batch or rollout on, and returns its version.

        A `Policy` can be replaced only by a `Policy`, and a plain function only by a plain function.
        """
        _check_policy(policy)
        with self._lock:
            if isinstance(policy, Policy) != isinstance(self._policy, Policy):
                raise TypeError("A collector keeps to a Policy or to a plain function, as it was started.")
            self._policy, self._version = policy, self._version + 1
            return self._version

    def pause(self) -> None:
        """Stops collecting until `resume`. Returns once neither the policy nor the envs are being called."""
        with self._lock:
            self._paused = True
            if threading.current_thread() is not self._thread:
                self._changed.wait_for(lambda: not self._working or not self._paused or self._closed)

    def resume(self) -> None:
        """Goes on collecting after `pause`."""
        with self._lock:
            self._paused = False
            self._changed.notify_all()

    def close(self) -> None:
        """Stops collecting and drops the unread segments. The envs stay open, and need a reset."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._queue.clear()
            self._changed.notify_all()
            if self._error is not None and not self._error_seen:
                log.warning("The collector had failed before it was closed.", exc_info=self._error)
        _in_use.discard(self._envs)
        if threading.current_thread() is not self._thread:
            self._thread.join(_CLOSE_SECONDS)

    def __iter__(self) -> Collector:
        return self

    def __next__(self) -> Segment:
        return self._take(None, iterating=True)  # type: ignore[no-any-return]

    def __enter__(self) -> Collector:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _take(self, timeout: float | None, *, iterating: bool) -> Any:
        segment = None
        try:
            with self._lock:
                self._changed.wait_for(
                    lambda: self._queue or self._closed or self._error is not None, timeout
                )
                if self._queue:
                    self._changed.notify_all()
                    segment = self._queue[0]
                    del self._queue[0]
                elif self._error is not None and not self._closed:
                    self._error_seen = True
                    raise self._error
                elif iterating:
                    raise StopIteration
            return segment
        except BaseException:  # after Ctrl-C the segment is still the next one
            with self._lock:
                if segment is not None and segment not in self._queue:
                    self._queue.appendleft(segment)
            raise

    def _run(self) -> None:
        failure: BaseException | None = None
        try:
            self._collect_rollouts() if isinstance(self._policy, Policy) else self._collect()
        except StopIteration as error:  # it would pass for the end of the segments
            failure = RuntimeError("The policy raised StopIteration.")
            failure.__cause__ = error
        except BaseException as error:
            failure = error
        with self._lock:
            self._working, self._error = False, failure
            self._changed.notify_all()

    def _collect(self) -> None:
        envs, cutter = self._envs, self._cutter
        while self._deliver([]):
            if not envs.poll(_POLL_SECONDS) or self._closed:
                continue
            steps = envs.recv()
            ids = steps[4]["env_id"]
            if not self._deliver(cutter.took(steps)):  # before the policy, which may be newer by then
                return
            with self._lock:
                policy, version = self._policy, self._version
            actions, extras = read_choice(cast(Any, policy)(steps[0]), envs.single_action_space, len(ids))
            if self._closed:  # the envs are the caller's again
                return
            envs.send(actions, ids)
            if cut_short := cutter.chose(actions, extras, version):
                self._deliver(cut_short)

    def _collect_rollouts(self) -> None:
        envs, space, failure = self._envs, self._envs.single_observation_space, None
        while self._deliver([]) and not envs.poll(_POLL_SECONDS, envs.num_envs):
            pass
        if self._closed:
            return
        observations, *_, info = envs.recv(envs.num_envs)
        self._cutter.begin(batches.take(space, observations, info["env_id"].argsort()))
        while not failure and self._deliver([]):
            with self._lock:
                policy, version = cast(Policy, self._policy), self._version
            pending = envs.rollout_async(policy, self._n_steps)
            while not pending.wait(_POLL_SECONDS):
                if self._closed:
                    return
            try:
                rollout = pending.result()
            except FarmError as error:
                rollout, failure = error.rollout, error
            if rollout:
                self._deliver(self._cutter.cut_rollout(rollout, version))
        if failure:
            raise failure

    def _deliver(self, segments: list[Segment]) -> bool:
        """Queues them as room comes, and waits out a pause. False once closed."""
        with self._lock:
            self._working = False
            waiting = deque(segments)
            while not self._closed:
                while waiting and len(self._queue) < self._max_queued:
                    self._queue.append(waiting.popleft())
                if segments or self._paused:
                    self._changed.notify_all()
                if not waiting and not self._paused:
                    self._working = True
                    break
                self._changed.wait()
            return self._working


def _check_policy(policy: object) -> None:
    if not (isinstance(policy, Policy) or callable(policy)):
        raise TypeError(
            f"policy must be a function of the observations or a Policy, not a {type(policy).__name__}."
        )
