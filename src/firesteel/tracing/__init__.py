"""Records a program on fake tensors as a graph of ATen operators, and differentiates it."""
