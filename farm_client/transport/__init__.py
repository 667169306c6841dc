"""Sockets, and the driver that moves a lease's requests and replies over them."""
