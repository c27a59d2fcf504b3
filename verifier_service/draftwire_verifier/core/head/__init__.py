"""Drafts with a head that reads the target's hidden states, between two passes of the target."""
