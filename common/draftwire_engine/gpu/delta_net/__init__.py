"""Gated delta nets on a GPU: the Triton kernels, and the backend that launches them."""
