"""The op interface and its implementations."""
