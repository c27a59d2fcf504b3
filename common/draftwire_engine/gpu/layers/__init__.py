"""Triton kernels for all of a layer but its attention, and the fused decoder that is built on them."""
