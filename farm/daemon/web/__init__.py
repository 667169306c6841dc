"""`--http`: health, metrics and a read-only page. docs/reference/monitoring.md describes each path."""
