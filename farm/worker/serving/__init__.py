"""A worker's loop: it accepts streams and answers their requests."""
