"""What a vector env does with its leases: batches, first-ready stepping and calls on chosen envs."""
