"""Each module with a `run(bench)` is a suite. docs/reference/performance.md gives the method."""
