"""The states of a lease, and the events between them. docs/internals/architecture.md draws them."""

from enum import Enum


class State(Enum):
    STARTING = "starting"  # its first worker is building the envs
    LIVE = "live"  # calls are sent and replies applied; in every other state calls wait
    RECONNECTING = "reconnecting"  # a stream is down, and its worker may be alive or dead
    MOVING = "moving"  # envs have stopped before a reset, which is to run on a new worker
    REBUILDING = "rebuilding"  # a worker has died or been given up, and a new one must take over the envs
    CLOSED = "closed"


class Event(Enum):
    BUILT = "built"
    DISCONNECTED = "disconnected"
    CONNECTED = "connected"
    SUSPENDED = "suspended"
    MOVED = "moved"
    CRASHED = "crashed"
    REPLACED = "replaced"  # by a worker that is to take up a snapshot
    ENDED = "ended"  # the holder closed it, or the farm took it away


TRANSITIONS = {
    (State.STARTING, Event.BUILT): State.LIVE,
    (State.LIVE, Event.DISCONNECTED): State.RECONNECTING,
    (State.LIVE, Event.SUSPENDED): State.MOVING,
    (State.RECONNECTING, Event.CONNECTED): State.LIVE,
    (State.RECONNECTING, Event.CRASHED): State.REBUILDING,
    (State.MOVING, Event.MOVED): State.LIVE,
    (State.MOVING, Event.CRASHED): State.REBUILDING,
    (State.REBUILDING, Event.BUILT): State.LIVE,
    (State.STARTING, Event.REPLACED): State.STARTING,
    **{
        (state, Event.REPLACED): State.REBUILDING
        for state in (State.LIVE, State.RECONNECTING, State.REBUILDING)
    },
    **{(state, Event.ENDED): State.CLOSED for state in State},
    **{(State.CLOSED, event): State.CLOSED for event in Event},  # a recovery may finish after `close`
}

LIVE = State.LIVE  # each step tests for it, and looking up an enum's member is slow
