"""A holder that speaks the protocol itself, to see just what a worker sends."""

import itertools
import uuid

from farm_client.protocol.messages import Build, Hello, Op, Recipe, fields
from farm_client.protocol.replies import decode_reply
from farm_client.protocol.values import dumps, encode
from farm_client.transport.wire import Wire
from peers import soon, take_lease, to_worker


class RawHolder:
    def __init__(self, box, env, count=1, timeout=60, autoreset="Disabled", **kwargs):
        self._box, self._numbers = box, itertools.count(1)
        self.lease = take_lease(box, env, uuid.uuid4().hex)
        self.wire = Wire(to_worker(box, self.lease))
        self.wire.send(Op.HELLO, 0, encode(fields(Hello(self.lease, "raw", False, timeout, False))))
        assert self.wire.receive(soon()).op == Op.HELLO
        recipes = [dumps(fields(Recipe(env, kwargs=kwargs)))] * count
        assert self.ask(Op.BUILD, (fields(Build(recipes, autoreset=autoreset)),))[0]

    def send(self, op, value):
        self.wire.send(op, number := next(self._numbers), encode(value))
        return number

    def ask(self, op, value):
        """The reply's results and notes."""
        self.send(op, value)
        while (frame := self.wire.receive(soon())).op == Op.WORKING:
            pass
        return decode_reply(frame.message)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._box.call("release", id=self.lease)
        self.wire.close()
