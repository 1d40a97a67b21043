"""From settings to a plan and a loading engine."""
