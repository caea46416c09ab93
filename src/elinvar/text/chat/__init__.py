"""Chats: their templates, their tools, and the parsing of replies."""
