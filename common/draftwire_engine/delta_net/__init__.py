"""Gated delta nets, the recurrent layers of Qwen3.5 and Qwen3-Next, on ragged batches with trees."""
