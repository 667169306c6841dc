"""A fleet on a Ray cluster. Ray starts and schedules the farms; no step goes through it.

launch() -> Manager, an actor on the caller's node -> a FarmNode actor on each node -> `farm serve`
            it keeps the farm file current            it holds the CPUs, restarts the daemon
"""

from farm_client.support import extras as _extras

try:
    import ray as _ray  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"farm.ray needs Ray, the `ray` extra. Install it with: {_extras.install_command('ray')}"
    ) from error

from farm.ray.launching import RayFleet, find, launch

__all__ = ["RayFleet", "find", "launch"]
