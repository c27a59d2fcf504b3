"""Finds a checkpoint, loads it, and checks the result against stock transformers."""
