"""Gated delta nets on a GPU: the Triton kernels, the metadata that they read, and their check."""
