"""`--http`: health, metrics and a read-only page. docs/operating/monitoring.md describes each path."""
