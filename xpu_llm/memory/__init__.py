"""The table of every buffer that a run holds, and the planner that sums it. No torch."""
