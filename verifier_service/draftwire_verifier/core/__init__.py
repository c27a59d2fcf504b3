"""The engine core: it schedules, verifies and commits tokens, and knows nothing of gRPC."""
