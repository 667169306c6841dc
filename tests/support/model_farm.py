"""A farm made of plain objects, which performs the core's effects with no process, socket or clock.

Its env is a running checksum of all that it was given, so a step that is lost or repeated shows for ever.
"""

import copy
import itertools
import json
import zlib
from collections import Counter, deque

import msgspec
import numpy as np
from gymnasium import spaces

from farm_client.core import effects
from farm_client.protocol.errors import Failure, FarmError, FarmUnavailable, SnapshotLost
from farm_client.protocol.frames import Frame
from farm_client.protocol.messages import Crash, Description, Grant, Notes, Op, Recipe, fields
from farm_client.protocol.replies import encode_reply
from farm_client.protocol.values import Message, decode, dumps, encode

RECIPE = dumps(fields(Recipe("Sum")))
SPACE = spaces.Discrete(1 << 32)


class Env:
    """It resets itself at the step after its episode's end. Across episodes it keeps `total`, and if it
    `remembers`, also `resets`, which no checkpoint holds."""

    def __init__(self, total=0, remembers=False):
        self.total, self.ended, self.lost, self.remembers, self.resets = total, True, None, remembers, 0

    def reset(self):
        self.total, self.ended = zlib.crc32(b"reset", self.total), False
        self.resets += self.remembers
        return self.total, False

    def step(self, action):
        self.total = zlib.crc32(bytes([action]), self.total + self.resets)
        self.ended = self.total % 4 == 0
        return self.total, self.ended


class Worker:
    def __init__(self, farm, snapshot=None):
        self.farm, self.alive, self.due = farm, True, False
        self.number, self.reply, self.connection = 0, None, None
        self.envs, self.size, self.track, self.bases = copy.deepcopy(snapshot) or ({}, 0, False, [None] * 2)

    def answer(self, op, number, message):
        assert number >= self.number, "request numbers must rise"
        if number > self.number:
            self.notes, self.number = Notes(), number
            results = self._run(op, message)
            if self.track:
                self.notes.digests = [
                    env.total if (env := self.envs.get(i)) else None for i in range(self.size)
                ]
            self.reply = encode_reply(results, self.notes)
        return Frame(Op.REPLY, number, self.reply)

    def _run(self, op, message):
        if op == Op.STEP_BATCH:
            if (
                self.farm.snapshots_every
                and self.number % self.farm.snapshots_every == 0
                and len(self.envs) == self.size
            ):
                self._snapshot_for_replay()
            return self._step(decode(message)[0].tolist(), list(self.envs))
        match op, *decode(message):
            case Op.BUILD, build:
                self.size, self.track = len(build["recipes"]), build["track"]
                self.envs = {} if build["vacant"] else dict(enumerate(self.farm.new_envs(self.size)))
                self._checkpoint(self.envs)
                return [self._describe()]
            case (Op.DESCRIBE,):
                return [self._describe()]
            case Op.SNAPSHOT, _ if not self.farm.forks:
                self.notes.failures.append(Failure("CannotSnapshot", "its process has a child process"))
            case Op.SNAPSHOT, _:
                return [(self._freeze(self.farm.new_name("s")), list(self.envs))]
            case Op.RESUME, describe, snapshot:
                if snapshot:
                    self._snapshot_for_replay()
                return [(self._describe(), None)] if describe else []
            case Op.LOAD_CHECKPOINTS, states:
                self.envs |= {index: _restored(state) for index, state in states.items()}
            case Op.KEEP_SNAPSHOTS, names:
                self.farm.end_replay_snapshots(but=names)
            case Op.REPLAY, starts, requests:
                self.envs = {index: self.envs[index] for index in starts}
                for number, _, tree, blob in requests:
                    reached = [index for index, start in starts.items() if start <= number]
                    self._step(decode(Message(tree, blob))[0].tolist(), reached, replaying=True)
                self.notes = Notes()
            case Op.LOSE, lost, _, _:
                for index, (_, seen) in lost.items():
                    self.envs[index] = Env()
                    self.envs[index].lost = int(seen[0]) if seen and not seen[1] else None
                self._checkpoint(lost)
            case Op.CONTINUE, _, _, unfinished, _:
                states = {index: state for index, (_, state) in unfinished.items()}
                assert not states.keys() & self.envs.keys(), "a reset ran twice"
                self.envs |= {index: _restored(state) for index, state in states.items()}
                rows = {index: self.envs[index].reset() for index in states}
                self._checkpoint(rows)
                return self._batch(rows)
            case Op.CLOSE, *_:
                pass
            case _:
                self.notes.failures.append(Failure("ProtocolError", f"unknown request {op}"))
        return []

    def _step(self, actions, indices, replaying=False):
        rows = {}
        for index in indices:
            env = self.envs[index]
            if env.lost is not None:
                rows[index], env.lost = (env.lost, None), None
            elif not env.ended:
                rows[index] = env.step(actions[index])
            elif self.due and not replaying:
                self.notes.unfinished[index] = 0, _saved(self.envs.pop(index))
            else:
                rows[index] = env.reset()
                if self.farm.exact:
                    self._checkpoint([index])
                elif self.track:
                    self.notes.episodes[index] = _saved(env)
        return self._batch(rows)

    def _describe(self):
        return fields(Description(SPACE, SPACE, {}, None, None, [RECIPE] * self.size, self.farm.exact))

    def _freeze(self, name):
        self.farm.snapshots[name] = copy.deepcopy((self.envs, self.size, self.track, self.bases))
        return name

    def _snapshot_for_replay(self):
        """As a real worker does, it ends its earlier ones but the last."""
        if self.track and self.farm.forks:
            self.farm.snapshots.pop(self.bases[0], None)
            self.bases = [self.bases[1], self.farm.new_name("r")]
            self.notes.snapshots[self._freeze(self.bases[1])] = list(self.envs)

    def _checkpoint(self, indices):
        self.notes.checkpoints |= {index: _saved(self.envs[index]) for index in indices if self.track}

    def _batch(self, rows):
        """A row's second item is True where its episode terminated, and None where it was truncated."""
        if not rows:
            return []
        observations, ends = zip(*(rows[index] for index in sorted(rows)), strict=True)
        flags = np.array([[end is True for end in ends], [end is None for end in ends]])
        indices = None if len(rows) == self.size else np.array(sorted(rows))
        return [(np.array(observations), indices, np.zeros(len(rows)), flags, [])]


def _saved(env):
    return json.dumps(vars(env) | {"resets": 0}).encode()


def _restored(state):
    env = Env()
    vars(env).update(json.loads(state))
    return env


class Connection:
    def __init__(self, farm, worker):
        self.farm, self.worker, self.frames, self.open = farm, worker, deque(), True

    def send(self, frame):
        op, number, message = frame.op, frame.number, frame.message
        self._check()
        fault = self.farm.fault("request")
        if fault == "lose the request":
            self.open = False
        elif fault == "die":
            self.worker.alive = False
        elif op == Op.HELLO:
            self.worker.connection = self
            self.frames.append(Frame(Op.HELLO, 0, encode({})))
        else:
            assert self.worker.connection is self, "a connection was used after its successor"
            reply = self.worker.answer(op, number, message)
            self.open, self.worker.alive = fault != "lose the reply", fault != "die before replying"
            if fault != "stay silent":
                self.frames.append(reply)

    def read(self):
        self._check()
        return self.frames.popleft() if self.frames else None

    def _check(self):
        if not (self.open and self.worker.alive):
            raise ConnectionResetError


class ModelFarm:
    """`fault(moment)` names what goes wrong at a "request" to a worker or a "control" call, if anything.

    Its envs are known to be `exact`, or else get the checkpoints of episodes. Unless it `forks`, it refuses
    snapshots. It takes one for a replay before each request whose number `snapshots_every` divides.
    """

    name = location = "model"
    reached = True

    def __init__(self, fault, exact=True, remembers=False, forks=True, snapshots_every=None):
        self.fault, self.now, self.held, self.snapshots = fault, 1.0, {}, {}
        self.exact, self.remembers, self.forks, self.snapshots_every = (
            exact,
            remembers,
            forks,
            snapshots_every,
        )
        self.forked_for = Counter()  # by reason
        self._numbers, self._down = itertools.count(), False

    def new_name(self, letter):
        return f"{letter}{next(self._numbers)}"

    def new_envs(self, count):
        return [Env(index, self.remembers) for index in range(count)]

    def grant(self, snapshot=None):
        name = self.new_name("w")
        self.held[name] = Worker(self, snapshot and self.snapshots[snapshot])
        return self._ticket(name)

    def end_replay_snapshots(self, but=()):
        self.snapshots = {name: one for name, one in self.snapshots.items() if name[0] != "r" or name in but}

    def run(self, procedure):
        resume, outcome, self._down = procedure.send, None, False
        while True:
            try:
                effect = resume(outcome)
            except StopIteration as finished:
                return finished.value
            try:
                resume, outcome = procedure.send, self._perform(effect)
            except (OSError, FarmError) as error:
                resume, outcome = procedure.throw, error

    def _perform(self, effect):
        match effect:
            case effects.Sleep(seconds):
                self.now += seconds
                return self.now
            case effects.Exchange(connection, frame, deadline):
                if frame:
                    connection.send(frame)
                if not (answer := connection.read()):
                    self.now = max(self.now, deadline)
                return answer
            case effects.HangUp(connection):
                connection.open = False
            case effects.Open(_, ticket, _):
                return Connection(self, self.held[bytes.fromhex(ticket).decode()])
            case effects.Together(procedures):
                return [*map(self.run, procedures)]
            case effects.Ask(_, "connect" | "expire" as method, {"worker": worker}):
                # It stays down for all the attempts at one call, so that the procedure meets the failure.
                self._down = self._down or self.fault("control")
                if self._down:
                    self.now += 10
                    raise FarmUnavailable("The daemon is down.")
                self.held[worker].alive &= method != "expire"
                return msgspec.to_builtins(self._ticket(worker))
            case effects.Ask(_, "leave", {"worker": worker}):
                self.held.pop(worker, None)
            case effects.Enqueue(_, "replace", {"reason": reason, "snapshot": snapshot}):
                if self.fault("control"):
                    raise FarmUnavailable("The daemon is down.")
                if snapshot and snapshot not in self.snapshots:
                    raise SnapshotLost("The snapshot is gone.")
                if reason not in ("overlap", "split"):
                    self.held.clear()
                self.forked_for[reason] += bool(snapshot)
                return [self.grant(snapshot)]
            case _:
                raise AssertionError(effect)
        return None

    def _ticket(self, name):
        crash = None if self.held[name].alive else Crash(name, "Sum", "died", time=self.now)
        return Grant("lease", "Sum", name, 10.0, name.encode().hex(), crash)
