"""Each module with a `run(bench)` is a suite. docs/performance.md gives the method."""
