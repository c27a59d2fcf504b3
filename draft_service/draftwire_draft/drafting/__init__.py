"""The drafter: the thread that runs the proposers and decides which guesses to send."""
