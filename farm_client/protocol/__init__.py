"""What both ends agree on, with no I/O. docs/internals/protocol.md describes it for other languages."""

VERSION = 2
