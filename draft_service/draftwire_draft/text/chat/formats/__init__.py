"""The families' own formats of tool calls. `dialects.py` describes each, and the rest is shared."""
