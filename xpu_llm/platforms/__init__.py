"""What this machine has: memory, cores, GPUs and a build of torch."""
