"""Low-bit layers inside other people's torch models: what the ipex-style API is made of."""
