"""Embeddings and scores, for the server and `LLM`: all that comes before and after the engine."""
