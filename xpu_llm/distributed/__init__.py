"""How ranks find each other and exchange activations."""
