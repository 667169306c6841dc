"""A worker as a process: its keeper, its files, and how the daemon reaches it."""
