"""From the arguments of `make` and `make_vec` to leases whose envs have been built."""
