"""From a conversation to its prompt."""
