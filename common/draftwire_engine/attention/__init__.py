"""The attention interface that transformers' model code calls, and its reference in torch."""
