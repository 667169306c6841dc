"""The least that stepping envs in other processes can cost: the simulator and the kernel, and none of ours.

Each process waits on a TCP socket, steps its envs, and answers. Nothing is encoded, checked or batched.
"""

import contextlib
import multiprocessing
import socket
from collections.abc import Callable, Iterator

from benchmarks.harness import Runner, timed

NAME = "bare sockets"
WITH_FRAMES = f"{NAME} that carry the frames"

Work = Callable[[], Callable[[], object]]  # builds envs, and returns what steps them once


def _serve(work: Work, port: int, request_bytes: int, reply_bytes: int) -> None:
    step, request, reply = work(), bytearray(request_bytes), bytes(reply_bytes)
    with socket.create_connection(("127.0.0.1", port)) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while sock.recv_into(request, 0, socket.MSG_WAITALL):
            step()
            sock.sendall(reply)


@contextlib.contextmanager
def bare_sockets(
    work: Work,
    workers: int,
    envs_each: int,
    request_bytes: int = 1,
    reply_bytes: int = 1,
    measure: Callable[[Callable[[], object]], Runner] | None = None,
) -> Iterator[Runner]:
    """In lockstep. With the default sizes no action and no observation travels."""
    with socket.create_server(("127.0.0.1", 0)) as server, contextlib.ExitStack() as stack:
        server.settimeout(300)
        arguments = work, server.getsockname()[1], request_bytes, reply_bytes
        for _ in range(workers):
            process = multiprocessing.get_context("spawn").Process(target=_serve, args=arguments)
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        socks = [stack.enter_context(server.accept()[0]) for _ in range(workers)]
        for sock in socks:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        request, reply = bytes(request_bytes), bytearray(reply_bytes)

        def step() -> None:
            for sock in socks:
                sock.sendall(request)
            for sock in socks:
                sock.recv_into(reply, 0, socket.MSG_WAITALL)

        yield measure(step) if measure else timed(step, workers * envs_each)
