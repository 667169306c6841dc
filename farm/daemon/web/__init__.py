"""`--http`: health, metrics and a read-only page. docs/monitoring.md describes each path."""
