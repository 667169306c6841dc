"""Every bound on what a peer can ask of us. docs/reference/daemon.md states the same figures."""

import errno

from farm_client.protocol.errors import LimitExceeded, OutOfDescriptors

MESSAGE_BYTES = 1 << 30  # on a stream, before and after decompression
CALL_BYTES = 16 << 20  # one Pyro5 message
SERPENT_BYTES = 2 << 20  # one in serpent, whose parser takes hundreds of times as much memory
HANDSHAKE_BYTES = 4096  # all that a peer can make us read before its token is checked
HANDSHAKE_SECONDS = 5.0
NESTING = 64
IMPLIED_ITEMS = 1 << 24  # that one message describes without carrying them
ENVS = 1 << 20  # in one vector env
ENVS_PER_WORKER = 1 << 14  # built one by one; a native vector env counts as one
WAITING_ACQUIRES = 1 << 17  # for each token
CONNECTIONS = 4096  # past the token check, each with at most one call in flight
STRANGERS = 256  # connections that have not shown a token yet
GREETINGS = 8  # streams that have not shown a worker their lease's id yet
UPLOAD_BYTES = 512 << 20  # the files of one py_modules
UPLOAD_FILES = 50_000
CACHED_UPLOADS = 100  # that a farm keeps for each token when nobody uses them
CACHED_UPLOAD_BYTES = 4 << 30
FETCH_BYTES = 4 << 30  # that one fetch takes from one worker
FETCH_FILES = 50_000  # of one worker
QUEUED_CALLS = 1 << 16  # uncollected calls on one lease


def check(what: str, value: int, limit: int, remedy: str) -> None:
    if value > limit:
        raise LimitExceeded(f"{what} is {value:,}, and the limit is {limit:,}. {remedy}")


def check_message(size: int) -> None:
    check("The size of a message in bytes", size, MESSAGE_BYTES, "Send less at once, or pack fewer envs.")


def check_nesting(depth: int) -> None:
    check("The nesting of a value", depth, NESTING, "Flatten it, and check that it does not contain itself.")


def check_descriptors(error: OSError) -> None:
    """No retry helps with this error, and no farm is at fault."""
    if error.errno in (errno.EMFILE, errno.ENFILE):
        raise OutOfDescriptors(
            f"This process cannot open another socket or file ({error.strerror}). It needs one for each "
            "worker: raise `ulimit -n`, close unused envs, or pack more with envs_per_worker."
        ) from None


def far_too_deep() -> LimitExceeded:
    """For a parser that gave up before we could count."""
    return LimitExceeded(f"The nesting of a value is far past the limit of {NESTING}. Flatten it.")
