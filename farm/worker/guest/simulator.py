"""The simulator in a guest, and the worker's requests to it. Only the worker knows what its API means."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import gc
import importlib
import inspect
import io
import os
import platform
import random
import shutil
import sys
import tempfile
import zlib
from typing import Any, Callable

import numpy as np

from . import outside, robosuite_spaces, wire

_LIBRARIES = ("gymnasium", "gym")
_MAIN_PACKAGES = (*_LIBRARIES, "numpy", "pettingzoo", "mujoco", "mujoco_py", "dm_control", "pybullet")
_SPACE_FIELDS = (
    "low", "high", "shape", "dtype", "n", "nvec", "start", "spaces", "min_length", "max_length",
    "character_list", "feature_space", "stack", "node_space", "edge_space",
)  # fmt: skip
_SPEC_FIELDS = ("id", "reward_threshold", "nondeterministic", "max_episode_steps")


class Host:
    """Each public method but `new_spaces` is a request."""

    def __init__(self) -> None:
        self._layers: list[Any] = []  # the env's wrappers, outermost first, and then the env itself
        self._spaces: tuple[Any, Any] = (None, None)
        self._spaces_sent = b""
        self._copy = ""  # of the holder's modules
        self._loop: Any = None
        self.watch = outside.Watch()

    # Before there is an env

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def put(self, name: str, data: bytes, mode: int) -> str:
        """One of the holder's files, where the launcher hides the farm's. Returns their folder."""
        if not self._copy:
            self._copy = tempfile.mkdtemp(prefix="py_modules-")
            atexit.register(shutil.rmtree, self._copy, True)
        path = os.path.join(self._copy, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(data)
        os.chmod(path, mode)
        return self._copy

    def start(self, upload: str | None, path: list[str], imports: list[str]) -> None:
        """`path` comes last, since it may also have the farm's own version of a package."""
        sys.path.extend(path)
        if upload:
            sys.path.insert(0, upload)
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (upload, os.environ.get("PYTHONPATH"))))
        for module in imports:
            importlib.import_module(module)

    def enter_folders(self, temporary: str | None, working: str | None) -> bool:
        """The worker's, unless the launcher hides them. False if the `working` one cannot be had."""
        if not (temporary and os.access(temporary, os.W_OK)):
            temporary = tempfile.mkdtemp(prefix="envfarm-guest-")
            atexit.register(shutil.rmtree, temporary, True)
        os.environ["TMPDIR"] = tempfile.tempdir = temporary
        if working and os.access(working, os.W_OK):
            sys.path[:] = map(os.path.abspath, sys.path)
            os.chdir(working)
            return True
        return not working

    def report(self, imports: list[str]) -> dict[str, Any]:
        names = dict.fromkeys([*(name.partition(".")[0] for name in imports), *_MAIN_PACKAGES])
        versions = {name: _version(name) for name in names}
        return {"python": platform.python_version(), "packages": {k: v for k, v in versions.items() if v}}

    def ids(self, module: str, libraries: bool) -> list[str]:
        """Those that are registered once `module` is imported, and the `libraries` themselves."""
        if module:
            importlib.import_module(module)
        for name in _LIBRARIES if libraries else ():
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
        return [one for name in _LIBRARIES for one in _registry(name)]

    def is_callable(self, module: str, name: str) -> bool:
        try:
            return callable(functools.reduce(getattr, name.split("."), importlib.import_module(module)))
        except AttributeError:
            return False

    def make(self, module: str, name: str, kwargs: dict[str, Any]) -> dict[str, Any]:
        """By a callable of `module`, or with none by a registered id."""
        factory: Any
        if module:
            factory = functools.reduce(getattr, name.split("."), sys.modules[module])
        else:
            library = next(one for one in _LIBRARIES if name in _registry(one))
            safety = sys.modules.get("safety_gymnasium.utils.registration")
            # Gymnasium's own wrappers refuse a step with a cost.
            maker: Any = safety if name in getattr(safety, "safe_registry", ()) else sys.modules[library]
            factory = functools.partial(maker.make, name)
            limit = kwargs.pop("max_episode_steps", None)
            if limit is not None:  # an old `make` takes no such argument
                sys.modules[library].spec(name).max_episode_steps = None if limit == -1 else limit
        refusal = None
        self.watch.begin(str(kwargs))
        try:
            env = self._awaited(factory(**kwargs))
        except TypeError as error:
            if "render_mode" not in kwargs or "argument 'render_mode'" not in str(error):
                raise
            mode, refusal = kwargs.pop("render_mode"), error  # the old API takes it in `render`
            env = self._awaited(factory(**kwargs))
        if not (hasattr(env, "reset") and hasattr(env, "step")):
            raise TypeError(f"The factory returned a {type(env).__name__}, which has no reset and step.")
        if not hasattr(env, "action_space") and callable(getattr(env, "action_spec", None)):
            raise TypeError(  # its steps have four values too, with other meanings
                f"The factory returned a {type(env).__name__}, which has dm_env's API. Install shimmy in the "
                "runtime, and return shimmy.DmControlCompatibilityV0(env), or another env in gym's style."
            )
        core = getattr(env, "unwrapped", env)
        self.watch.built(core)
        self._layers = [env]
        while self._layers[-1] is not core:
            self._layers.append(getattr(self._layers[-1], "__dict__", {}).get("env", core))
        takes = {method: _takes(self._layers, method) for method in ("reset", "render")}
        takes["seed"] = _takes([core], "seed")  # a wrapper takes one even if its env does not
        if (
            refusal
            and "mode" not in takes["render"]
            and mode not in (None, getattr(env, "render_mode", None))
        ):
            raise refusal
        spec = getattr(env, "spec", None)
        return {
            "takes": takes,
            "spec": {key: getattr(spec, key, None) for key in _SPEC_FIELDS} if hasattr(spec, "id") else None,
            "classes": [kind.__name__ for kind in type(env).__mro__],
            "versions": _versions(core),
        }

    # The env

    def step(self, action: Any) -> Any:
        self.watch.before_step()
        return self._awaited(self._layers[0].step(action))

    def get(self, path: tuple[str, ...]) -> tuple[bool, Any]:
        """Whether it is callable, and its value. An object stays here, where dotted names reach into it."""
        value = self._find(path)
        travels = isinstance(value, wire.PLAIN) or _is_space(value)
        return callable(value), value if travels else _opaque(value)

    def set(self, path: tuple[str, ...], value: Any) -> None:
        setattr(self._find(path[:-1]) if path[:-1] else self._owner(path[0]), path[-1], value)

    def call(self, path: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result, and the arrays among the arguments, since the method may have filled them."""
        result = self._awaited(self._find(path)(*args, **kwargs))
        return result, [one for one in (*args, *kwargs.values()) if type(one) is np.ndarray]

    def names(self, path: tuple[str, ...]) -> list[str]:
        return dir(self._find(path)) if path else [name for layer in self._layers for name in dir(layer)]

    def acts(self) -> tuple[str, list[str]]:
        return self.watch.acts()

    def guard(self, is_copy: bool, is_replaying: bool) -> None:
        self.watch.guard(is_copy, is_replaying)

    def flush(self) -> None:
        files = [one for one in gc.get_objects() if issubclass(type(one), io.IOBase)]
        for file in 2 * files:  # twice, since one may write to another
            with contextlib.suppress(Exception):
                if file.writable():
                    file.flush()

    def close(self) -> None:
        self.watch.end()
        if self._layers and hasattr(self._layers[0], "close"):
            self._awaited(self._layers[0].close())

    def new_spaces(self, request: str) -> tuple[Any, Any] | None:
        if not (self._layers and request in ("step", "make", "call", "set")):
            return None
        env, before = self._layers[0], self._spaces
        spaces = self._spaces = getattr(env, "observation_space", None), getattr(env, "action_space", None)
        if request == "step" and spaces[0] is before[0] and spaces[1] is before[1]:
            return None
        shown = [space if _is_space(space) else None for space in spaces]
        if spaces[0] is None:
            shown[0] = robosuite_spaces.of_observations(self._layers)
        if spaces[1] is None:
            shown[1] = robosuite_spaces.of_actions(env)
        sent, self._spaces_sent = self._spaces_sent, wire.dumps(shown, convert)
        return None if sent == self._spaces_sent else (shown[0], shown[1])

    # Its generators

    def seed_globals(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed % 2**32)

    def generator(self, state: dict[str, Any] | None = None) -> Any:
        """The env's own, if it is of the present kind. It changes in place: the env may hold an alias."""
        own: Any = getattr(self._layers[-1], "np_random", None)
        if not isinstance(own, wire.GENERATOR):
            return None
        if state:
            bits = own.bit_generator
            bits.state = state
        return own

    def save(self) -> tuple[Any, ...]:
        """The global generators, and the env's own if it is of the old kind."""
        version, words, gauss = random.getstate()
        return (version, np.array(words, np.uint32), gauss), [one.get_state() for one in self._legacy()]

    def load(self, python: tuple[Any, ...], legacy: list[Any]) -> None:
        random.setstate((python[0], tuple(python[1].tolist()), python[2]))
        for generator, state in zip(self._legacy(), legacy):
            if not 0 <= state[2] <= len(state[1]) == 624:  # numpy would use it as an index unchecked
                raise ValueError("The checkpoint's generator state is malformed.")
            generator.set_state(state)

    def _legacy(self) -> list[Any]:
        own = getattr(self._layers[-1], "np_random", None)
        return [np.random, own] if isinstance(own, np.random.RandomState) else [np.random]

    def _owner(self, name: str) -> Any:
        """Some wrappers pass on reads and keep assignments, and others pass on neither."""
        for layer in self._layers[:-1]:
            if name in getattr(layer, "__dict__", ()) or hasattr(type(layer), name):
                return layer
        return self._layers[-1]

    def _find(self, path: tuple[str, ...]) -> Any:
        if path[0] == "unwrapped":
            return functools.reduce(getattr, path[1:], self._layers[-1])
        return functools.reduce(getattr, path, self._owner(path[0]))

    def _awaited(self, value: Any) -> Any:
        if not inspect.iscoroutine(value):
            return value
        self._loop = self._loop or importlib.import_module("asyncio").new_event_loop()
        return self._loop.run_until_complete(value)


def convert(value: Any) -> Any:
    """What travels in place of an object."""
    if _is_space(value):
        names = [kind.__name__ for kind in type(value).__mro__]
        fields = {name: getattr(value, name) for name in _SPACE_FIELDS if hasattr(value, name)}
        return wire.Described(" ".join(names), fields)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(type(value), "model_dump"):
        return value.model_dump()
    if hasattr(type(value), "detach") and hasattr(type(value), "cpu"):
        value = value.detach().cpu()
    is_array = hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__")
    return np.asarray(value) if is_array and not isinstance(value, wire.PLAIN) else _opaque(value)


def text_of(value: Any, show: Callable[[Any], str]) -> str:
    try:
        return show(value)[:10_000]
    except Exception:
        return object.__repr__(value)


def _takes(layers: list[Any], method: str) -> list[str]:
    """The parameters of the outermost layer that does not just pass on whatever it gets."""
    names = ["**"]
    for layer in layers:
        with contextlib.suppress(AttributeError, TypeError, ValueError):
            taken = inspect.signature(getattr(layer, method)).parameters.values()
            names = ["**" if one.kind is one.VAR_KEYWORD else one.name for one in taken]
        if "**" not in names:
            break
    return names


def _opaque(value: Any) -> wire.Described:
    return wire.Described(type(value).__name__, text_of(value, repr)[:1000])


def _is_space(value: Any) -> bool:
    """By name, since simulators bring their own copies of gym's."""
    names = [kind.__name__ for kind in type(value).__mro__]
    return any(name.endswith("Space") or name in ("Box", "Discrete") for name in names)


def _registry(library: str) -> Any:
    registry = getattr(getattr(sys.modules.get(library), "envs", None), "registry", {})
    return getattr(registry, "env_specs", registry) if not isinstance(registry, dict) else registry


def _versions(core: Any) -> dict[str, str]:
    """Of the packages that the env's classes come from, that their modules import, and that it holds."""
    modules = [sys.modules[kind.__module__] for kind in type(core).__mro__ if kind.__module__ in sys.modules]
    values = [value for one in (core, *modules) for value in getattr(one, "__dict__", {}).values()]
    names = {name for name in _MAIN_PACKAGES if name in sys.modules}
    for value in (*modules, *values):
        kind = value if issubclass(type(value), type) else type(value)
        names.add(str(vars(value).get("__name__") if kind is type(sys) else kind.__module__))
    versions = {name: _version(name) for name in {name.partition(".")[0] for name in names}}
    for module in modules:
        path = getattr(module, "__file__", None) or ""
        if os.path.isfile(path) and "-packages" + os.sep not in path:
            with open(path, "rb") as file:
                versions[module.__name__] = f"with the checksum {zlib.crc32(file.read()):x}"
    return {name: version for name, version in versions.items() if version}


def _version(package: str) -> str:
    version = getattr(sys.modules.get(package), "__dict__", {}).get("__version__")
    if isinstance(version, str):
        return version.partition("+")[0]
    for folder in filter(os.path.isdir, sys.path):  # Python 3.7 has no importlib.metadata
        for name in os.listdir(folder):
            if name.lower().startswith(package.lower() + "-") and name.endswith((".dist-info", ".egg-info")):
                return name.rpartition(".")[0].split("-")[1].partition("+")[0]
    return ""
