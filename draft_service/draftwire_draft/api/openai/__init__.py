"""OpenAI's request and reply formats, and their conversion to and from ours. It does no I/O."""
