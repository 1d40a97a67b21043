"""Connections, uploads and headers."""
