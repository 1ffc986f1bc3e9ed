"""Dividing a reply, as it arrives, into reasoning, content and tool calls."""
