"""Runs the engine core in a process of its own, so that it shares no GIL with the sockets."""
