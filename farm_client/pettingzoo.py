"""PettingZoo games on a farm."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, TypeVar

from gymnasium.spaces import Space

from farm_client.building.py_modules import PyModules
from farm_client.building.recipes import EnvLike, WithApi
from farm_client.core.options import JOURNAL_BYTES, CrashOn, Folder, OnCrash
from farm_client.env import RemoteEnv, make
from farm_client.env_base import updated_space
from farm_client.farms.address import Addresses
from farm_client.protocol.compression import Compress
from farm_client.snapshot import Copyable, generators_of
from farm_client.support import extras

with extras.needed("pettingzoo"):
    from pettingzoo import AECEnv, ParallelEnv

__all__ = ["RemoteAECEnv", "RemoteParallelEnv", "aec_env", "parallel_env"]

# The client has its own copy of these. Every other public attribute is the remote game's.
_MIRRORED = frozenset({
    "metadata", "render_mode", "possible_agents", "agents", "agent_selection", "rewards", "terminations",
    "truncations", "infos",
})  # fmt: skip
# The part of the episode's state that is kept at the client.
_STATE = (*sorted(_MIRRORED), "_cumulative_rewards", "_skip_agent_selection", "_crashed", "_observed")


class _UnlessTheGames:
    """A method of ours that gives way to the remote game's own attribute of that name."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, game: _RemoteGame | None, kind: type | None = None) -> Any:
        if game is not None and self._method.__name__ in game._env._remote_names:
            return game.__getattr__(self._method.__name__)
        return self._method.__get__(game, kind)


class _RemoteGame(Copyable):
    snapshot = _UnlessTheGames(Copyable.snapshot)
    restore = _UnlessTheGames(Copyable.restore)
    fork = _UnlessTheGames(Copyable.fork)

    agents: list[Any]
    possible_agents: list[Any]

    def __init__(self, env: RemoteEnv, on_crash: OnCrash) -> None:
        self._env = env
        self._survives = on_crash != "raise"
        self._spaces: dict[tuple[str, Any], Space[Any]] = {}
        self._given: dict[tuple[str, Any], Space[Any]] = {}  # the latest of each, in any episode
        self._shared_spaces: dict[int, Space[Any]] = {}
        self.metadata, self.render_mode = env.metadata, env.render_mode
        if env.has_wrapper_attr("possible_agents"):
            self.possible_agents = env.get_wrapper_attr("possible_agents")

    @classmethod
    def _acquire(
        cls: type[G],
        env: EnvLike | ModuleType = None,
        address: Addresses = None,
        *,
        token: str | None = None,
        wrappers: Iterable[Callable[..., Any]] = (),
        call_timeout: float | None = None,
        acquire_timeout: float = 60,
        on_crash: OnCrash = "raise",
        crash_on: CrashOn = None,
        compress: Compress = "auto",
        journal_bytes: int = JOURNAL_BYTES,
        py_modules: PyModules = None,
        forward_output: bool = False,
        fetch_to: Folder = None,
        env_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> G:
        """Makes a game on a farm. Agents act at once under `parallel_env`, and in turns under `aec_env`.

        `env` is an id such as "butterfly/pistonball-v6", a game's module, that module's name, or a function
        that builds the game. The other arguments are as for `farm_client.make`. See docs/guide/training.md.
        """
        api = "aec" if issubclass(cls, AECEnv) else "parallel"
        remote = make(
            WithApi(api, env.__name__ if isinstance(env, ModuleType) else env), address, token=token,
            wrappers=wrappers, call_timeout=call_timeout, acquire_timeout=acquire_timeout, on_crash=on_crash,
            crash_on=crash_on, compress=compress, journal_bytes=journal_bytes, py_modules=py_modules,
            forward_output=forward_output, fetch_to=fetch_to, env_kwargs=(env_kwargs or {}) | kwargs,
        )  # fmt: skip
        try:
            return cls(remote, on_crash)
        except BaseException:
            remote.close()
            raise

    @property
    def lease_id(self) -> str:
        """The id under which the farm knows this game, as `farm release` takes it."""
        return self._env.lease_id

    def observation_space(self, agent: Any) -> Space[Any]:
        """Returns the agent's observation space."""
        return self._space("observation", agent)

    def action_space(self, agent: Any) -> Space[Any]:
        """Returns the agent's action space."""
        return self._space("action", agent)

    def state(self) -> Any:
        """Returns the game's global state, if the game has one."""
        return self._env.call("state")

    def render(self) -> Any:
        """Returns the game's frame. With `render_mode="human"` it returns None, and a window shows it."""
        return self._env.render()

    @_UnlessTheGames
    def apply(self, function: Callable[..., Any], /, *args: Any) -> Any:
        """Runs `function(game, *args)` on the farm, and returns a copy of its result."""
        return self._env.apply(function, *args)

    @_UnlessTheGames
    def restart(self) -> None:
        """Closes the game, and builds a new one in a new process. Reset it next."""
        self._env.restart()
        self.agents, self._spaces, self._shared_spaces = [], {}, {}

    @_UnlessTheGames
    def fetch(self) -> None:
        """Brings the files that the game has written to `fetch_to` now. `close` does that too."""
        self._env.fetch()

    @_UnlessTheGames
    def logs(self) -> str:
        """Returns what the game has printed."""
        return self._env.logs()

    def close(self) -> None:
        """Closes the game and frees its worker."""
        self._env.close()

    def __enter__(self: G) -> G:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "possible_agents":
            raise AttributeError(f"A remote game has no attribute {name!r}.")
        if name in ("observation_spaces", "action_spaces"):
            return {one: self._space(name.removesuffix("_spaces"), one) for one in self.possible_agents}
        return self._env.__getattr__(name)  # `getattr` would find the client's own first

    def __setattr__(self, name: str, value: Any) -> None:
        ours = hasattr(type(self), name) and not isinstance(vars(_RemoteGame).get(name), _UnlessTheGames)
        if name.startswith("_") or name in _MIRRORED or ours:
            super().__setattr__(name, value)
        else:
            self._env.set_wrapper_attr(name, value)

    def _inner(self) -> RemoteEnv:
        return self._env

    def _form(self) -> str:
        return f"a {type(self).__name__} around {self._env._form()}"

    def _client_state(self) -> dict[str, Any]:
        return {
            "mirrored": {name: vars(self)[name] for name in _STATE if name in vars(self)},
            "survives": self._survives,
            "drawn_from": {key: space for key, space in self._given.items() if generators_of(space)},
        }

    def _rewind(self, state: dict[str, Any]) -> None:
        for name in _STATE:
            vars(self).pop(name, None)
        vars(self).update(state["mirrored"])
        self._spaces = {}  # each is asked for anew, and keeps its object if it is the same

    @classmethod
    def _copy_around(cls: type[G], inner: RemoteEnv, state: dict[str, Any]) -> G:
        game = cls(inner, "replay" if state["survives"] else "raise")
        game._rewind(state)
        game._given = state["drawn_from"]
        return game

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, Any]:
        view, info = self._env.reset(seed=seed, options=options)
        if "possible_agents" in info:
            self.possible_agents = info["possible_agents"]
        return view, self._infos(info)

    def _infos(self, info: dict[str, Any]) -> Any:
        """The agents' infos. The rest of `info` says what the game has done to its spaces."""
        if info.get("new_spaces"):
            self._spaces, self._shared_spaces = {}, {}
        for keys, rebuilt, new in info.get("spaces", ()):
            if held := [self._given[key] for key in keys if key in self._given]:
                changed = dict.fromkeys(keys, new if rebuilt else updated_space(held[0], new))
                self._spaces, self._given = self._spaces | changed, self._given | changed
        return info["infos"]

    def _space(self, kind: str, agent: Any) -> Space[Any]:
        """One object for as long as the game's space stays the same, so that seeding it works."""
        key = kind, agent
        if key not in self._spaces:
            identity, space = self._env.call("agent_space", kind, agent)
            had = (self._given.get(key), self._shared_spaces.get(identity))
            space = next((one for one in had if one is not None and one == space), space)
            self._spaces[key] = self._given[key] = self._shared_spaces[identity] = space
        return self._spaces[key]


G = TypeVar("G", bound=_RemoteGame)


class RemoteParallelEnv(_RemoteGame, ParallelEnv[Any, Any, Any]):  # type: ignore[misc]
    """A PettingZoo `ParallelEnv` whose game runs on a farm. `parallel_env` returns it.

    Attributes:
        agents: The agents that are still in the episode.
        possible_agents: All agents that the game can have, if it says so.
        metadata: The game's metadata.
        render_mode: The game's render mode.
    """

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        """Starts an episode, and returns `(observations, infos)`, each a dict by agent."""
        (self.agents, observations), infos = self._reset(seed, options)
        return observations, infos

    def step(self, actions: dict[Any, Any]) -> tuple[Any, Any, Any, Any, Any]:
        """Takes each agent's action. Returns `(observations, rewards, terminations, truncations, infos)`."""
        view, _, _, crashed, info = self._env.step(actions)
        if not crashed:
            self.agents, observations, rewards, terminations, truncations = view
            return observations, rewards, terminations, truncations, self._infos(info)
        agents, observations, *_ = view  # as last seen
        self.agents = []
        return (
            {agent: observations[agent] for agent in agents if agent in observations},
            dict.fromkeys(agents, 0.0),
            dict.fromkeys(agents, False),
            dict.fromkeys(agents, True),
            {agent: dict(info) for agent in agents},
        )


class RemoteAECEnv(_RemoteGame, AECEnv[Any, Any, Any]):  # type: ignore[misc]
    """A PettingZoo `AECEnv` whose game runs on a farm. `aec_env` returns it.

    Attributes:
        agents: The agents that are still in the episode.
        possible_agents: All agents that the game can have, if it says so.
        agent_selection: The agent whose turn it is.
        rewards: Each agent's reward from the last step.
        terminations: For each agent, whether its episode has terminated.
        truncations: For each agent, whether its episode has been truncated.
        infos: Each agent's latest info.
        metadata: The game's metadata.
        render_mode: The game's render mode.
    """

    _crashed = False  # the episode has died with its worker, so the agents' last turns are played here
    _observed: dict[Any, Any]  # what each agent last saw in this episode

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        """Starts an episode."""
        self._show(*self._reset(seed, options))
        self._crashed, self._observed = False, {}

    def step(self, action: Any) -> None:
        """Plays `action` for the agent whose turn it is."""
        if not self._crashed:
            view, _, _, crashed, info = self._env.step(("step", action))
            if not crashed:
                self._show(view, self._infos(info))
                return
            agent = self.agent_selection
            had_ended = self.terminations.get(agent) or self.truncations.get(agent)
            self._truncate(info)
            if not had_ended:
                self._cumulative_rewards[agent] = 0.0  # it has seen them, and gets one more turn
                return
        if self.agents:
            self._was_dead_step(action)

    def observe(self, agent: Any) -> Any:
        """Returns what the agent sees now. It takes a round trip to the farm."""
        if not self._crashed:
            observation, _, _, crashed, info = self._env.step(("observe", agent))
            if not crashed:
                if self._survives:
                    self._observed[agent] = copy.deepcopy(observation)
                return observation
            self._truncate(info)
        return self._observed.get(agent)

    def _show(self, view: tuple[Any, ...], infos: dict[Any, Any]) -> None:
        self.agents, self.agent_selection, self.rewards, self._cumulative_rewards, *flags = view
        self.terminations, self.truncations = flags
        self.infos = infos

    def _truncate(self, info: dict[str, Any]) -> None:
        self._crashed = True
        self._skip_agent_selection = None
        self.rewards = dict.fromkeys(self.agents, 0.0)
        for agent in self.agents:
            if not (self.terminations[agent] or self.truncations[agent]):
                self.truncations[agent], self.infos[agent] = True, dict(info)


parallel_env = RemoteParallelEnv._acquire
aec_env = RemoteAECEnv._acquire
