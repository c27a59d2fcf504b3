"""The draft service: the public API, the drafters, and text."""
