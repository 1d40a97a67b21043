"""A plan as people and programs read it: in words, as JSON and as a page."""
