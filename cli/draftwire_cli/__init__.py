"""The `draftwire` command. It imports torch only for the commands that need it."""
