"""Runs a transformers model on ragged batches, over a paged cache of its own."""
