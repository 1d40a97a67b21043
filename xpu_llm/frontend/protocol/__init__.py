"""The fields of a request."""
