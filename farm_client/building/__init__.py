"""From the arguments of `make` to leases whose envs have been built, or copied."""
