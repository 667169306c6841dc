"""Turns what a user asks for into a recipe that a worker can build."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from gymnasium.envs.registration import EnvSpec, registry

from farm_client.pickling import PYTHON, own_code, pickled
from farm_client.protocol.messages import Recipe, WrapperRecipe, fields
from farm_client.protocol.values import dumps, loads, travels


@dataclass(frozen=True)
class WithApi:
    """An env that the worker hosts as another kind than Gymnasium's. Adapters pass it to `make` as `env`."""

    api: str
    env: Any


EnvLike = str | Callable[..., Any] | WithApi | None
WrapperLike = str | Callable[..., Any] | Mapping[str, Any]


def source(env: EnvLike) -> Any:
    """The id or the factory."""
    return env.env if isinstance(env, WithApi) else env


def label(env: EnvLike) -> str | None:
    """What the daemon calls this env. A factory's label is in angle brackets, as no id can be."""
    if (env := source(env)) is None or isinstance(env, str):
        return env
    inner = env.func if isinstance(env, functools.partial) else env
    name: str = getattr(inner, "__name__", type(inner).__name__)
    return f"<{name.strip('<>')[:100]}>"


def write(env: EnvLike, wrappers: Iterable[WrapperLike], kwargs: Mapping[str, Any]) -> bytes:
    api, env = env.api if isinstance(env, WithApi) else "gymnasium", source(env)
    if isinstance(env, EnvSpec) or not (env is None or isinstance(env, str) or callable(env)):
        raise ValueError(f"env must be an id or a function that builds the env, not {type(env).__name__}.")
    # A factory needs --allow-code anyway, so its enums and config objects need not decay to their bases.
    is_data = _arrives_unchanged if callable(env) else travels
    data = {name: value for name, value in kwargs.items() if is_data(value)}
    code = {name: value for name, value in kwargs.items() if name not in data}
    factory = pickled(env, "factory") if callable(env) else None
    readers = _code_of(env) if isinstance(env, str) else []
    code_kwargs = pickled(code, "keyword arguments", beside=readers) if code or readers else None
    if readers and code_kwargs == pickled({}, "keyword arguments"):  # no global has changed
        code_kwargs = None
    steps = [_wrapper(wrapper) for wrapper in wrappers]
    recipe = Recipe(
        env=None if callable(env) else env,
        factory=factory,
        kwargs=data,
        code_kwargs=code_kwargs,
        wrappers=steps,
        python=PYTHON if factory or code_kwargs or any(step.code for step in steps) else None,
        api=api,
    )
    return dumps(fields(recipe))


def as_list(wrappers: Any) -> list[Any]:
    """One wrapper counts as a list of one."""
    return [wrappers] if isinstance(wrappers, str | Mapping) or callable(wrappers) else list(wrappers or ())


def name_of(wrapper: WrapperLike) -> str:
    """`module:Class`, or nothing for a wrapper that can travel only as code."""
    step = _named(wrapper)
    return step.name or "" if step else ""


def by_name(wrapper: WrapperLike) -> WrapperLike:
    """The same wrapper as plain data, where that is possible: specs are logged as JSON."""
    step = _named(wrapper)
    if step is None or not (step.name or "").startswith("gymnasium."):
        return wrapper
    return {"name": step.name, "args": list(step.args), "kwargs": step.kwargs}


def _wrapper(wrapper: WrapperLike) -> WrapperRecipe:
    step = _named(wrapper)
    if step and (not callable(wrapper) or (step.name or "").startswith("gymnasium.")):
        return step
    if not callable(wrapper):
        raise ValueError(f"A wrapper is a class, a partial of one or 'module:Class', not {wrapper!r}.")
    # Only the farm knows which packages it allows by name, so both forms go.
    step = step or WrapperRecipe()
    return WrapperRecipe(step.name, step.args, step.kwargs, pickled(wrapper, "wrapper"))


def _code_of(id: str) -> list[Any]:
    """For "module:ID", the user's env class or factory, or else the imported modules of its package."""
    module, _, name = id.partition(":")
    # A runtime imports the module afresh, and could load no pickle of ours.
    if not name or "@" in name or not own_code.own_module(package := module.partition(".")[0]):
        return []
    entry = getattr(registry.get(name), "entry_point", None)
    if isinstance(entry, str):
        module, _, name = entry.partition(":")
        entry = getattr(sys.modules.get(module), name, None)
    inside = (own_code.own_module(one) for one in list(sys.modules) if one.partition(".")[0] == package)
    return [entry] if entry else [*filter(None, inside)]


def _named(wrapper: WrapperLike) -> WrapperRecipe | None:
    if isinstance(wrapper, str):
        return WrapperRecipe(wrapper)
    if isinstance(wrapper, Mapping) and "name" in wrapper:
        return WrapperRecipe(wrapper["name"], tuple(wrapper.get("args", ())), dict(wrapper.get("kwargs", {})))
    kind, args, kwargs = wrapper, (), {}
    if isinstance(wrapper, functools.partial):
        kind, args, kwargs = wrapper.func, wrapper.args, wrapper.keywords
    if not isinstance(kind, type) or "." in kind.__qualname__ or kind.__module__ == "__main__":
        return None
    name = f"{kind.__module__}:{kind.__name__}"
    return WrapperRecipe(name, args, kwargs) if travels((args, kwargs)) else None


def _arrives_unchanged(value: Any) -> bool:
    return travels(value) and _same_types(value, loads(dumps(value)))


def _same_types(value: Any, copy: Any) -> bool:
    if type(value) is not type(copy):
        return False
    if isinstance(value, dict):
        return all(map(_same_types, value.items(), copy.items()))
    if isinstance(value, set | frozenset):  # in no order
        return all(map(_arrives_unchanged, value))
    return not isinstance(value, list | tuple) or all(map(_same_types, value, copy))
