"""The OpenAI API, as a thin layer over `GenerationService`."""
