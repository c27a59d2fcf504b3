"""Measures what hostile, varied and large requests cost the two services."""
