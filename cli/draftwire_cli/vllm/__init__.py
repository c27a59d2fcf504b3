"""Lets `draftwire serve` take the command line of `vllm serve`. `table.py` says what each flag does."""
