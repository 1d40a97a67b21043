"""The native CPU backend. Only `backend` and `packing` import torch."""
