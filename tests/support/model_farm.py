"""A farm made of plain objects, which performs the core's effects with no process, socket or clock.

Its env is a running checksum of all that it was given, so a step that is lost or repeated shows for ever.
"""

import itertools
import json
import zlib
from collections import deque

import numpy as np
from gymnasium import spaces

from farm_client.core import effects
from farm_client.protocol.errors import Failure, FarmUnavailable
from farm_client.protocol.frames import Frame
from farm_client.protocol.messages import Crash, Description, Grant, Notes, Op, fields
from farm_client.protocol.replies import decode_actions, encode_reply
from farm_client.protocol.values import Message, decode, encode

SPACE = spaces.Discrete(1 << 32)


class Env:
    """It resets itself at the step after its episode's end, and keeps only `total` across episodes."""

    def __init__(self, total=0):
        self.total, self.ended, self.lost = total, True, None

    def reset(self):
        self.total, self.ended = zlib.crc32(b"reset", self.total), False
        return self.total, False

    def step(self, action):
        self.total = zlib.crc32(bytes([action]), self.total)
        self.ended = self.total % 4 == 0
        return self.total, self.ended


class Worker:
    def __init__(self, name):
        self.name, self.alive, self.due, self.envs = name, True, False, {}
        self.number, self.reply, self.connection, self.track = 0, None, None, False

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
            return self._step(decode_actions(message)[0].tolist(), list(self.envs))
        match op, *decode(message):
            case Op.BUILD, build:
                self.size, self.track = len(build["recipes"]), build["track"]
                self.envs = {} if build["vacant"] else {index: Env(index) for index in range(self.size)}
                self._checkpoint(self.envs)
                return [fields(Description(SPACE, SPACE, {}, None, None, build["recipes"], True))]
            case Op.RESTORE, states:
                self.envs |= {index: _restored(state) for index, state in states.items()}
            case Op.REPLAY, starts, requests:
                for number, _, tree, blob in requests:
                    reached = [index for index, start in starts.items() if start <= number]
                    self._step(decode_actions(Message(tree, blob))[0].tolist(), reached, replaying=True)
                self.notes = Notes()
            case Op.LOSE, lost:
                for index, (_, seen) in lost.items():
                    self.envs[index] = Env()
                    self.envs[index].lost = int(seen[0]) if seen and not seen[1] else None
                self._checkpoint(lost)
            case Op.CONTINUE, states, _:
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
                self.notes.suspended[index] = _saved(self.envs.pop(index))
            else:
                rows[index] = env.reset()
                self._checkpoint([index])
        return self._batch(rows)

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
    return json.dumps(vars(env)).encode()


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
    """`fault(moment)` names what goes wrong at a "request" to a worker or a "control" call, if anything."""

    name = "model"

    def __init__(self, fault):
        self.fault, self.now, self.held = fault, 1.0, {}
        self._names = (f"w{number}" for number in itertools.count())

    def grant(self):
        name = next(self._names)
        self.held[name] = Worker(name)
        return self._ticket(name)

    def perform(self, effect):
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
                return Connection(self, self.held[ticket])
            case effects.AskTicket(_, grant, _, kill):
                self._reach_daemon()
                self.held[grant.worker].alive &= not kill
                return self._ticket(grant.worker)
            case effects.Replace():
                self._reach_daemon()
                self.held.clear()
                return self, self.grant()
            case effects.AskSuccessor(_, grant, overlap):
                if self.fault("control"):
                    return None
                if not overlap:
                    del self.held[grant.worker]
                return self, self.grant()
            case effects.Leave(_, grant):
                self.held.pop(grant.worker, None)
            case effects.HasOthers() | effects.PassOver():
                return False
        return None

    def _reach_daemon(self):
        if self.fault("control"):
            raise FarmUnavailable("The daemon is down.")

    def _ticket(self, name):
        crash = None if self.held[name].alive else Crash(name, "Sum", "died", time=self.now)
        return Grant("lease", "Sum", name, 10.0, name, crash, ["overlaps"])
