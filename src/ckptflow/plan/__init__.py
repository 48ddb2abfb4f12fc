"""Output tensors as pieces of stored ones, and the invertible ops that arrange them. No I/O."""
