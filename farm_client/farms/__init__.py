"""Reaching farms: addresses, credentials, control calls, and choosing among several."""
