"""Where a source tensor's numbers come from: stored, joined from shards, dequantised or merged with an adapter."""

from ckptflow.values.tensors import Tensor, is_column_major, quantisation_of, read_as, stored_parts

__all__ = ["Tensor", "is_column_major", "quantisation_of", "read_as", "stored_parts"]
