"""Text to token ids and back: prompts, chat templates, detokenizing and stop strings."""
