"""Drafting a reply's next tokens, so that one step can confirm several."""
