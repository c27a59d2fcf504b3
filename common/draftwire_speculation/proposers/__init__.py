"""The sources of guesses. Each implements `draftwire_speculation.proposer.Proposer`."""
