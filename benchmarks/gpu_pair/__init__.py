"""Benchmarks the whole pair on a GPU, with no network: `python -m benchmarks.gpu_pair`."""
