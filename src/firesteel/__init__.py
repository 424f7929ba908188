"""A just-in-time compiler for PyTorch programs, with float8 training built in."""
