"""Speed measurements against any OpenAI-style server."""
