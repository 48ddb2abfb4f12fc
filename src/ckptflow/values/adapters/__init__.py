"""Adapters, as updates to the tensors of their base."""
