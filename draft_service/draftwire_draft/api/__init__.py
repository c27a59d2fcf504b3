"""The public APIs: `GenerationService` over gRPC, and OpenAI's API over HTTP."""
