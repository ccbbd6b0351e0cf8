"""Chats, tools and reasoning: from messages to a prompt, and from an answer's text to its parts."""
