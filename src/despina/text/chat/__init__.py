"""Chats: templates, tool calls and reasoning."""
