"""One reply, from its request to its last token, across verifiers if one fails."""
