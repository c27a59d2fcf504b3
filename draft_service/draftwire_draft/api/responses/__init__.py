"""OpenAI's Responses API, as a translation of the chat API. It keeps no state and does no I/O."""
