"""The HTTP server, which serves OpenAI's API as a thin layer over `GenerationService`."""
