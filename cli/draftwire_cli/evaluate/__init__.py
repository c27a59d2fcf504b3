"""`draftwire evaluate`: whether a draft pays on a team's own prompts."""
