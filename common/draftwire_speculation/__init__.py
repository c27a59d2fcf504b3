"""Trees of guessed tokens, the proposers that grow them, and what a guess is worth."""
