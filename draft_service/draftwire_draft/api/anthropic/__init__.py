"""Anthropic's Messages API, as a translation of the chat API. It does no I/O."""
