"""Building envs of each kind, and keeping track of each one's episode."""
