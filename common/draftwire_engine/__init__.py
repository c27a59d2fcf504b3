"""Runs a transformers model on ragged batches, over a paged KV cache that the engine manages."""
