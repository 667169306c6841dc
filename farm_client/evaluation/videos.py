"""Writes an episode's frames to an MP4 file as they come."""

from __future__ import annotations

import contextlib
import urllib.parse
import warnings
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np

from farm_client.support.extras import needed

_EVEN = ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-preset", "veryfast"]  # players need even sides


def encoder() -> Any:
    with needed("video"):
        import imageio_ffmpeg

    return imageio_ffmpeg


def name_of(task: str, seed: int, repeat: int | None) -> str:
    """A task's name may hold a slash, or be too long for a file."""
    name = urllib.parse.quote(task, safe="", errors="surrogatepass")
    name = name if len(name) < 120 else f"{name[:100]}-{crc32(name.encode()):x}"
    return f"{name}-seed{seed}{'' if repeat is None else f'-{repeat}'}.mp4"


class VideoWriter:
    """A video is not worth an episode, so a failure is only a warning."""

    def __init__(self, path: Path, rate: Any) -> None:
        self._path, self._rate = path, rate if isinstance(rate, int | float) and 0 < rate < 1000 else 30
        self._writer: Any = None
        self._shape: tuple[int, ...] = ()
        self._broken = False

    def add(self, frame: np.ndarray[Any, Any]) -> None:
        try:
            if not (self._writer or self._broken):
                self._shape = height, width, _ = frame.shape
                self._writer = encoder().write_frames(
                    str(self._path), (width, height), fps=self._rate, macro_block_size=1, output_params=_EVEN
                )
                self._writer.send(None)
            if frame.shape == self._shape and not self._broken:
                self._writer.send(np.ascontiguousarray(frame, np.uint8))
        except (OSError, RuntimeError) as error:
            self._broken = True
            warnings.warn(f"The video {self._path} could not be written: {error}", stacklevel=1)

    def close(self) -> Path | None:
        """Its path, if there is a video."""
        if self._writer:
            with contextlib.suppress(OSError):
                self._writer.close()
        return self._path if self._writer and not self._broken and self._path.exists() else None
