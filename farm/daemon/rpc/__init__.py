"""The farm's port: who may call, the `Farm` that they call, and the tickets for streams."""
