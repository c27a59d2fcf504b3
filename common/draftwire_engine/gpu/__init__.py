"""The fast paths of AMD and NVIDIA GPUs: paged attention in Triton, graphs, and FP8 weights."""
