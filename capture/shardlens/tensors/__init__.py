"""Tensors that have only a shape, and how an op on them is answered."""
