"""One rank's process: it schedules, runs and samples steps."""
