"""The quantised checkpoint formats that the engine runs."""
