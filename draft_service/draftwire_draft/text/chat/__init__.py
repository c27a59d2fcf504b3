"""Chats in and out: templates, tools, reasoning, and the grammars that hold a reply to them."""
