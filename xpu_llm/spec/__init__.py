"""What a model, a format, a backend and a run are. No torch."""
