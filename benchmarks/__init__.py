"""Benchmarks of firesteel beside eager PyTorch and torch.compile. `python -m benchmarks --help` lists them."""
