"""Does what the pool asks for: starts, watches and ends workers and snapshots."""
