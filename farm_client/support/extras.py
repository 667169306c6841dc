"""Says what to install when an optional library is missing."""

import contextlib
from collections.abc import Iterator

# As in pyproject.toml. envfarm is on no index, so a command must not ask one for `envfarm[...]`.
REQUIREMENTS = {
    "sb3": ["stable-baselines3>=2.6"],
    "pettingzoo": ["pettingzoo>=1.25"],
    "tianshou": ["tianshou>=2.0"],
    "ray": ["ray>=2.30"],
    "video": ["imageio-ffmpeg>=0.5"],
    "onnx": ["onnxruntime>=1.18.1", "onnx>=1.17", "onnxscript>=0.6.2"],
}


def install_command(extra: str) -> str:
    """It works however envfarm was installed, and in any shell."""
    return "pip install " + " ".join(f'"{requirement}"' for requirement in REQUIREMENTS[extra])


@contextlib.contextmanager
def needed(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. Install it with: {install_command(extra)}", name=error.name
        ) from None
