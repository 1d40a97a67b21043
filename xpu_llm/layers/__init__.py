"""The kinds of layer. Each knows its weights, cache, shards, buffers and forward pass."""
