"""A module for each API that an env may have. The rest of the worker sees only interface.py."""
