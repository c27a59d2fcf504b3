"""The paged KV cache: what each layer keeps, its tensors, and the allocator of its blocks."""
