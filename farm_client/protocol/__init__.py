"""What both ends agree on, with no I/O. docs/protocol.md describes it for other languages."""

VERSION = 1
