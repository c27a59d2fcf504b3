"""The public APIs: `GenerationService` over gRPC, and OpenAI's and Anthropic's APIs over HTTP."""
