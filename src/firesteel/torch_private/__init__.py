"""The one place that imports private PyTorch names and absorbs differences between its versions."""
