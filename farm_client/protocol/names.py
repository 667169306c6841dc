"""Names that an adapter and its other half on the farm agree on."""

MONITOR = "farm.worker.monitor:Monitor"  # a wrapper that every farm allows
WRAPPER_CLASSES = "wrapper_classes"  # an attribute of envs built for Stable-Baselines3

# Modules whose wrappers keep no global state.
KNOWN_WRAPPERS = (
    "gymnasium.wrappers",
    "minigrid.wrappers",
    "stable_baselines3.common.atari_wrappers",
    "farm.worker.monitor",
)


def of_class(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"
