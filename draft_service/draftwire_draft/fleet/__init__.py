"""The verifiers that a draft service knows, and the choice among them."""
