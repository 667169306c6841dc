"""A module for each API that an env may have.

A new kind is a module here that presents its envs as `gymnasium.Env`s (foreign.py helps), with a subclass of
`Simulator` for whatever else differs (interface.py). If a recipe names its API, it has a `Kind` in the table
of farm/worker/envs/building.py. If it is told by what a factory returns, plain.py recognises it.
"""
