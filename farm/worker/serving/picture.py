"""Draws an env for the page, in a forked copy of its worker.

`render` may pop frames, draw random numbers, hang or crash. In a copy that is cut off from the worker's
descriptors and shared memory, none of that reaches the episode, and the worker steps on meanwhile. The
copy can also draw an env that was made with no render mode.

The daemon reads TAKEN, then a PNG or the reason why there is none, up to the end of the connection.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import signal
import socket
import struct
import time
import warnings
import zlib
from typing import Any

import numpy as np

from farm.worker.envs.kinds.interface import NoPicture
from farm.worker.envs.member import Member
from farm.worker.process.judge import Role
from farm.worker.process.outside_state import Watch

TAKEN = b"."
PNG = b"\x89PNG\r\n\x1a\n"
SECONDS = 15
_LONGEST_SIDE = 1024


def send(envs: list[Member], index: int, sock: socket.socket, watch: Watch) -> None:
    """Returns once the copy exists. It is the keeper's child, unseen by the env and --recycle-memory."""
    with sock, contextlib.suppress(OSError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about forking with threads: at worst the copy hangs till its alarm
        sock.sendall(TAKEN)  # fails if the daemon has given up
        if pid := os.fork():
            _reap(pid)
            return
        try:
            if not os.fork():
                _isolate(sock)
                watch.become(Role.DRAWING)
                sock.sendall(_answer(envs, index))
        finally:
            os._exit(0)


def _reap(pid: int) -> None:
    deadline = time.monotonic() + 2
    while not os.waitpid(pid, os.WNOHANG)[0]:
        if time.monotonic() > deadline:  # stuck in some library's fork handler
            os.kill(pid, signal.SIGKILL)
        time.sleep(0.0005)


def _isolate(sock: socket.socket) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(SECONDS)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - {sock.fileno(), nowhere}:
        os.dup2(nowhere, fd)
    libc = ctypes.CDLL(None)
    libc.prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE: a crash leaves no core file
    with open("/proc/self/maps", "rb") as maps:
        for span, rights, *_ in map(bytes.split, maps.readlines()):
            if rights[1::2] == b"ws":  # writable and shared
                start, end = (int(bound, 16) for bound in span.split(b"-"))
                libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.PROT_READ)
    os.environ.update(SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy")
    os.nice(10)


def _answer(envs: list[Member], index: int) -> bytes:
    try:
        if envs and index >= len(envs):
            raise NoPicture(f"This worker holds no such env. Choose one from 0 to {len(envs) - 1}.")
        if not envs or not envs[index].present:
            raise NoPicture("This worker holds no such env now.")
        if envs[index].last is None:
            raise NoPicture("This env has not been reset yet.")
        return _png(envs[index].simulator.draw())
    except Exception as error:
        reason = str(error) if type(error) is NoPicture else f"render raised {type(error).__name__}: {error}"
        return reason[:2000].encode(errors="replace")


def _png(frame: Any) -> bytes:
    """By hand, since these few lines spare every box an imaging library."""
    if frame is None:
        raise NoPicture("render gave nothing. Make this env with render_mode='rgb_array'.")
    pixels = np.asarray(frame)
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (3, 4) or not pixels.size:
        raise NoPicture(f"render gave {pixels.dtype}{pixels.shape}, not an RGB image of uint8.")
    stride = -(-max(pixels.shape) // _LONGEST_SIDE)
    pixels = pixels[::stride, ::stride, :3]
    height, width, _ = pixels.shape
    rows = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))  # each starts with its filter: none
    header = struct.pack("!2I5B", width, height, 8, 2, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows.tobytes(), 1), b"IEND")
    return PNG + b"".join(struct.pack(f"!I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
