"""Virtual environments of simulators that pin another Python, for the tests and the benchmark.

Each is made once, and kept under ~/.cache/envfarm by its requirements. `python -m venvs` makes them all.
"""

import hashlib
import importlib.metadata
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import filelock

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "envfarm", "venvs")
UV = [sys.executable, "-m", "uv", "--quiet", "--no-python-downloads"]


@dataclass(frozen=True)
class Venv:
    version: str
    requirements: tuple[str, ...]
    imports: str  # run once, so that what they load is compiled, and a broken install is not kept
    without_dependencies: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()

    def python(self):
        """The path of its Python. The first caller installs it, while any others wait."""
        folder = CACHE / f"{self.version}-{hashlib.sha256(repr(self).encode()).hexdigest()[:12]}"
        done = folder / "installed"
        CACHE.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(CACHE / f"{folder.name}.lock"):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                self._install(folder)
                done.touch()
        return str(folder / "bin/python")

    def words(self):
        return [*(["env", *self.variables] if self.variables else []), self.python()]

    def command(self):
        """For --runtime."""
        return shlex.join(self.words())

    def _install(self, folder):
        python, with_uv = str(folder / "bin/python"), self.version != "3.7"  # which uv does not support
        _run(find_python(self.version), "-m", "venv", *["--without-pip"] * with_uv, str(folder))
        pip = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
        install = [*UV, "pip", "install", "--python", python] if with_uv else pip
        _run(*install, *self.requirements)
        if self.without_dependencies:
            _run(*install, "--no-deps", *self.without_dependencies)
        _run("env", "-u", "PYTHONDONTWRITEBYTECODE", *self.variables, python, "-c", f"import {self.imports}")


GYM = Venv("3.7", ("numpy<1.22", "six", "cloudpickle<1.7"), "gym.envs.classic_control", ("gym==0.17.3",))
GAMES = Venv("3.8", ("gym==0.23.1", "numpy<1.22", "procgen==0.10.7", "crafter==1.8.3"), "procgen, crafter")
SAFETY = Venv("3.10", ("safety-gymnasium==1.0.0",), "safety_gymnasium")
ROBOSUITE = Venv(
    "3.8",
    # Its own list has an OpenCV that needs a desktop, and a keyboard driver that needs a compiler.
    ("mujoco<3.2", "numba", "scipy", "pillow", "opencv-python-headless<4.11", "termcolor", "h5py"),
    "robosuite",
    ("robosuite==1.4.1",),
    ("MUJOCO_GL=osmesa", "PYOPENGL_PLATFORM=osmesa"),
)
# The farm runs in this one, from the checkout.
_FARMS = [one for one in importlib.metadata.requires("envfarm") if "extra ==" not in one]
METAWORLD = Venv("3.11", ("metaworld==3.1.2", "packaging", *_FARMS), "metaworld.policies")


def find_python(version):
    """On PATH, or else under pyenv, whose shims on PATH run only the version that it has selected."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    name = f"python{version}"
    for python in (shutil.which(name), *pyenv.glob(f"versions/{version}.*/bin/{name}")):
        if python and subprocess.run([python, "-c", ""], capture_output=True).returncode == 0:
            return str(python)
    raise FileNotFoundError(f"{name} is neither on PATH nor under pyenv. Run `pyenv install {version}`.")


def _run(*command):
    result = subprocess.run(command, capture_output=True, text=True, cwd=CACHE, timeout=900)
    if result.returncode:
        raise RuntimeError(f"{shlex.join(command)} failed:\n{result.stdout}{result.stderr}")


if __name__ == "__main__":
    for venv in (GYM, GAMES, SAFETY, ROBOSUITE, METAWORLD):
        print(venv.command(), flush=True)
