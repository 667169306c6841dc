"""The client's side of a lease, with no socket, clock or thread. A driver does its I/O."""
