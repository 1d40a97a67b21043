"""Starts the workers, watches them and restarts them, from the server process."""
