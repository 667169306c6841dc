"""A module for each API that an env may have.

A new kind is a module here with a subclass of `Foreign`, which presents its env as a `gymnasium.Env`. If it
is told by what a factory returns, gymnasium_envs.py recognises it. If a recipe names its API, it has a
`Kind`, in the table of farm/worker/envs/building.py.
"""
