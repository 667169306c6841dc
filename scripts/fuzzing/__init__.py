"""Feeds our parsers malformed input. Run it with scripts/fuzz."""
