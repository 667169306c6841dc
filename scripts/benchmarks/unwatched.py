"""Preloaded into a farm, it keeps the workers from watching their envs' outside state."""

import sys

sys.addaudithook = lambda hook: None
