"""Draft heads: small models that guess the next tokens from the target's hidden states."""
