"""Chats: rendering them through a template, and finding what the assistant wrote in the result."""
