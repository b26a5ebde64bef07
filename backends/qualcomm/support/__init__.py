"""Processes, files, logs, progress and the cache."""
