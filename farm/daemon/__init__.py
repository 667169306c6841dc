"""The daemon decides who holds which worker. It is not on the path of a step."""
