"""An OpenEnv `Environment`, called as OpenEnv's own server calls it."""

from __future__ import annotations

import contextlib
import importlib
import sys
import typing
from collections.abc import Callable
from typing import Any

from farm.worker.envs.event_loop import awaited
from farm.worker.envs.kinds import actions
from farm.worker.envs.kinds.agent_envs import Unspecified
from farm.worker.envs.kinds.foreign import Foreign, parameters
from farm_client.protocol.records import as_dict, is_record_class

_SERVER = "openenv.core.env_server"


def is_environment(env: Any) -> bool:
    library = sys.modules.get(f"{_SERVER}.interfaces")
    return library is not None and isinstance(env, library.Environment)


class OpenEnv(Foreign):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.observation_space, self.action_space = Unspecified(), Unspecified()
        self._library = importlib.import_module(_SERVER)
        self._reset, self._step = self._method("reset"), self._method("step")
        self._validate = actions.validator(actions.given_classes(env) or self._action_classes())
        self._session = contextlib.AsyncExitStack()
        self._has_session = callable(getattr(env, "mcp_session", None))
        if self._has_session:  # else each call of a tool would get a new one, and lose its state
            awaited(self._session.enter_async_context(env.mcp_session()))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        seeded = {"seed": seed} if seed is not None and not self.seed_warning() else {}
        observation, *_, info = self._as_step(awaited(self._reset(**(options or {}) | seeded)))
        return observation, info

    def step(self, action: Any, **kwargs: Any) -> Any:
        action = self._validate(action) if self._validate else action
        return self._as_step(awaited(self._step(action, **kwargs)))

    def render(self) -> None:
        return None

    def close(self) -> None:
        try:
            if self._has_session:
                awaited(self._session.aclose())
        finally:
            super().close()

    def seed_warning(self) -> str | None:
        if parameters(self._reset) & {"seed", "**"}:
            return None
        return "the seed has no effect, since the env's reset takes none. Give it a `seed` parameter."

    def _method(self, name: str) -> Callable[..., Any]:
        """The async form, where the env has its own. The inherited one would block the loop."""
        twin = f"{name}_async"
        overridden = getattr(type(self._outer), twin) is not getattr(self._library.Environment, twin)
        return typing.cast(Callable[..., Any], getattr(self._outer, twin if overridden else name))

    def _action_classes(self) -> list[Any]:
        """From an annotation, or from `Environment[MyAction, ...]`. The bare `Action` says nothing."""
        env, library = self._outer, self._library
        bases = [base for kind in type(env).__mro__ for base in vars(kind).get("__orig_bases__", ())]
        candidates = [actions.annotated_classes(self._step), actions.annotated_classes(env.step)]
        candidates += [[argument] for base in bases for argument in typing.get_args(base)[:1]]
        for classes in candidates:
            if any(is_record_class(kind) and kind is not library.Action for kind in classes):
                return classes
        if library.MCPEnvironment and isinstance(env, library.MCPEnvironment):
            return [library.ListToolsAction, library.CallToolAction]
        raise TypeError(
            f"{type(env).__name__} does not name the class of its actions. Annotate the action of its "
            f"`step`, or serve it from a factory that sets `env.{actions.ATTRIBUTE} = MyAction`."
        )

    def _as_step(self, result: Any) -> tuple[Any, ...]:
        if not isinstance(result, self._library.Observation):
            raise TypeError(f"An OpenEnv env must return an Observation, not a {type(result).__name__}.")
        if (fields := as_dict(result)) is result:
            fields = result.model_dump()  # for its error, which says what is wrong
        observation = {name: value for name, value in fields.items() if name not in ("reward", "done")}
        reward = 0.0 if result.reward is None else result.reward
        return observation, reward, result.done, False, dict(fields.get("metadata") or {})
