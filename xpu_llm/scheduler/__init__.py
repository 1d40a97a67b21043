"""Decides which tokens each step computes and which cache blocks they use. No torch."""
