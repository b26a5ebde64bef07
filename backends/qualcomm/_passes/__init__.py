"""Graph rewrites. Nothing here needs the QNN SDK, a device or a file."""
