"""A worker builds envs and answers a stream. Its keeper watches it. Neither needs a live daemon."""
