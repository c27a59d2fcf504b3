"""The verifier's gRPC side: it checks requests, and translates between protobuf and the core."""
