"""From schemas and tools to grammars."""
