"""Generations on tiny models while services are killed, frozen, drained and cut off."""
