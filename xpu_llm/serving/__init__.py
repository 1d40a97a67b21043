"""The OpenAI-style HTTP server. No torch."""
