"""How the ranks of a split model exchange activations."""
