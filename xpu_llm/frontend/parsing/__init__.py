"""Splits the text of a reply into thinking, answer and tool calls while it is written."""
