"""Runs a client's policy next to the envs, and samples its actions."""

from farm.worker.policies.actor import Actor, PolicyError
from farm.worker.policies.policy_state import Memory
from farm.worker.policies.store import PolicyStore

__all__ = ["Actor", "Memory", "PolicyError", "PolicyStore"]
