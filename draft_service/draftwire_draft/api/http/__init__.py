"""The HTTP server, which serves each API as a thin layer over `GenerationService`."""
