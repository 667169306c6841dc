"""Finds the surface of whichever version this process has imported, by looking at it while it runs.

The manual is the release's in both cases. Its page on the API says what is public.
"""

import ast
import contextlib
import functools
import gc
import http.client
import importlib
import inspect
import json
import os
import re
import signal
from urllib.parse import urlsplit

import click
import gymnasium
import numpy as np
import Pyro5.api
from click.testing import CliRunner
from compatibility.surface import Surface, show
from prometheus_client.parser import text_string_to_metric_families

import farm
import farm_client

_PACKAGES = ("farm", "farm_client")
_PROTOCOLS = {
    f"__{name}__" for name in ("enter", "exit", "aenter", "aexit", "iter", "next", "len", "deepcopy")
}


def survey(root, pages, served):
    """`served` is the port, address, page and token of a farm of this version, which has `--http`."""
    # The methods from `offer` on are for our own client, and change with the protocol.
    for_stock_proxies = pages["docs/internals/protocol.md"].partition("| `offer()`")[0]
    for_users = [text for path, text in pages.items() if "/internals/" not in path]
    surface, manual = Surface(), "\n".join([*for_users, for_stock_proxies])
    code = re.findall(r"```.*?```|`[^`\n]+`", manual, re.DOTALL)
    documented = set(re.findall(r"\w+", " ".join(code)))
    with contextlib.ExitStack() as stack:
        _add_names(surface, listed_names(pages), _instances(stack))
        _add_pyro_arguments(surface, for_stock_proxies)
    _add_commands(surface, root)
    _add_variables(surface, root, documented)
    _add_served(surface, root, manual, *served)
    return surface


def listed_names(pages):
    """The reference's functions and classes, each with its members."""
    sections = re.findall(r"^### `([\w.]+)`(.*?)(?=^##|\Z)", pages["docs/reference/api.md"], re.S | re.M)
    return {
        name: set(re.findall(r"^(?:\| |- \*\*)`(?:async |await )?(?:\w+\.)?(\w+)", text, re.M))
        for name, text in sections
    }


def _instances(stack):
    """Only an instance shows which attributes a constructor sets, or a class that has no public name."""
    local = stack.enter_context(farm.local(isolation="thread", workers=8))
    keep, address = stack.enter_context, local.address
    env, envs = (
        keep(farm_client.make("CartPole-v1", address)),
        keep(farm_client.make_vec("CartPole-v1", 1, address)),
    )
    policy = farm_client.Policy(lambda seen: np.zeros(len(seen), np.int64))
    envs.reset()
    rollout = envs.rollout(policy, 1)
    collector = keep(farm_client.collect(envs, lambda _: np.zeros(1, np.int64)))
    unnamed = {"LocalFarm": local, "Pending": env.reset_async(), "Selection": envs.select()}
    others = [
        env,
        envs,
        policy,
        rollout,
        collector,
        next(collector),
        keep(farm_client.sb3.make_vec_env("CartPole-v1", 1, address)),
        keep(farm_client.pettingzoo.parallel_env("pettingzoo.classic.rps_v2", address)),
        keep(farm_client.pettingzoo.aec_env("pettingzoo.classic.rps_v2", address)),
    ]
    for game in others[-2:]:
        game.reset()
    return unnamed, {type(one): one for one in others}


def _add_names(surface, listed, instances):
    unnamed, by_class = instances
    public = {name: type(instance) for name, instance in unnamed.items()}
    for name in listed.keys() - unnamed.keys():
        path, _, last = name.rpartition(".")
        if last in (module := importlib.import_module(path)).__all__:
            public[name] = getattr(module, last)
    for name, thing in public.items():
        surface.add(f"{name} exists")
        if inspect.isclass(thing):
            surface.add_function(name, thing, name == "farm_client.Policy")  # users construct no other
            for base in thing.__mro__[1:]:
                surface.add(f"{name} is a {base.__name__}", not _is_ours(base) or base in public.values())
            _add_members(surface, name, thing, unnamed.get(name, by_class.get(thing)), listed[name])
        else:
            surface.add_function(name, thing)
    spec = gymnasium.spec("Farm-v0")
    surface.add(f"Farm-v0 enters by {spec.entry_point}")
    surface.add(f"Farm-v0's vectors enter by {spec.vector_entry_point}")


def _is_ours(kind):
    return kind.__module__.partition(".")[0] in _PACKAGES


def _attributes(kinds):
    """What these classes define, declare or assign to."""
    return {name for kind in kinds for name in (*dir(kind), *inspect.get_annotations(kind), *_assigned(kind))}


@functools.cache
def _assigned(kind):
    source = "" if kind.__module__ == "builtins" else inspect.getsource(kind)
    return re.findall(r"self\.(\w+)(?::.*)? = ", source)


def _add_members(surface, name, kind, instance, documented):
    """A member is public if the manual has it, or if a base class from another library does."""
    inherited = _attributes(base for base in kind.__mro__ if not _is_ours(base))
    members = _attributes(kind.__mro__) if instance is None else dir(instance)
    for member in members:
        if member in _PROTOCOLS:
            surface.add(f"{name}.{member} exists")
        elif not member.startswith("_"):
            public = member in documented or member in inherited
            surface.add(f"{name}.{member} exists", public)
            if inspect.isroutine(method := getattr(kind, member, None)):
                surface.add_function(f"{name}.{member}", method, public)


def _add_pyro_arguments(surface, manual):
    """The daemon of `_instances` runs in this process, so the functions that it exposes are here."""
    for one in gc.get_objects():
        if type(one) is type(survey) and hasattr(one, "_pyroExposed") and _is_ours(one):
            written = re.findall(rf"`{one.__name__}\(([^`]*)\)`", manual)
            arguments = re.findall(r"\w+", " ".join(written))
            surface.add_function(f"Pyro5 {one.__name__}", one, bool(written), only=arguments)


def _main(root):
    module, name = re.search(
        r'^farm = "(.+):(.+)"', (root / "pyproject.toml").read_text(), re.MULTILINE
    ).groups()
    return getattr(importlib.import_module(module), name)


def _add_commands(surface, root):
    commands = [("farm", _main(root))]
    for name, command in commands:
        context = click.Context(command)
        surface.add(f"{name} is callable", not command.hidden)
        if isinstance(command, click.Group):
            names = command.list_commands(context)
            commands += [(f"{name} {one}", command.get_command(context, one)) for one in names]
        required, position = surface.required.setdefault(name, set()), 0
        for parameter in command.params:
            facts, spellings = parameter.to_info_dict(), [*parameter.opts, *parameter.secondary_opts]
            if isinstance(parameter, click.Argument):
                spellings, position = [f"argument {position}"], position + 1
            if parameter.required:
                required.add(spellings[0])
            said = ["exists", "is a switch" if facts.get("is_flag") else f"takes {facts['nargs']} values"]
            said += [] if parameter.required else [f"defaults to {show(facts['default'])}"]
            said += ["is repeatable"] if facts["multiple"] else []
            said += [f"may be {choice}" for choice in facts["type"].get("choices", ())]
            said += [f"is also {facts['envvar']}"] if facts["envvar"] else []
            for spelling in spellings:
                for fact in said:
                    surface.add(f"{name} {spelling} {fact}", not (command.hidden or facts.get("hidden")))


def _add_variables(surface, root, documented):
    """Those that the code names by themselves, and not in a sentence. The flags' own come with the flags."""
    flags = {fact.rpartition(" ")[2] for fact in surface.offered if " is also " in fact}
    files = [file for package in _PACKAGES for file in (root / package).rglob("*.py")]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    for name in flags | {text for text in texts if re.fullmatch(r"(FARM|XDG)_[A-Z_]+", text)}:
        surface.add(f"the variable {name} is used", name in documented)


def _add_served(surface, root, manual, port, address, page, token):
    """With one worker that is held and one that has crashed, so that every field and metric shows."""
    proxy = Pyro5.api.Proxy(f"PYRO:farm@127.0.0.1:{port}")
    proxy._pyroHandshake, proxy._pyroTimeout = token, 60
    with proxy, farm_client.make("CartPole-v1", address, on_crash="replay") as env:
        env.reset(seed=0)
        os.kill(next(one["pid"] for one in proxy.status()["workers"] if one["lease"]), signal.SIGKILL)
        env.step(0)
        status = proxy.status()
        for method in proxy._pyroMethods:
            surface.add(f"Pyro5 {method} exists", f"Pyro5 {method} is callable" in surface.promised)
        _add_fields(surface, "status()", status)
        printed = CliRunner().invoke(_main(root), ["status", "--json", address], catch_exceptions=False)
        _add_fields(surface, "farm status --json", json.loads(printed.stdout))

        worker = next(one["name"] for one in status["workers"] if one["lease"])
        for route in re.findall(r"^\| `(/[\w/]*)` \|", manual, re.MULTILINE):
            path = route.replace("WORKER/N", f"{worker}/0")
            surface.add(f"GET {route} answers {_get(page, path, None)[0]} without the token")
            code, kind, body = _get(page, path, token)
            surface.add(f"GET {route} answers {code} {kind}")
            if kind == "application/json":
                _add_fields(surface, f"GET {route}", json.loads(body))
        for family in text_string_to_metric_families(_get(page, "/metrics", token)[2].decode()):
            for sample in family.samples:
                labels = [key if key == "slot" else f"{key}={text}" for key, text in sample.labels.items()]
                surface.add(f"the metric {sample.name}{{{','.join(sorted(labels))}}} is a {family.type}")


def _get(page, path, token):
    with contextlib.closing(http.client.HTTPConnection(urlsplit(page).netloc, timeout=30)) as connection:
        connection.request("GET", path, headers={"Authorization": f"Bearer {token}"} if token else {})
        response = connection.getresponse()
        return response.status, response.headers.get_content_type(), response.read()


def _add_fields(surface, source, value, path=""):
    if isinstance(value, dict):
        for key, item in value.items():
            surface.add(f"{source} has {path}.{key}")
            _add_fields(surface, source, item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            _add_fields(surface, source, item, f"{path}[]")
