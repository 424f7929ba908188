"""Launching on a GPU: the CUDA driver, the replay of CUDA graphs, and float8 GEMMs through cuBLAS."""
