"""Chats, prompts with completions, preference pairs and plain texts, as tokens."""

from trainport_worker.data.chats.source import Chats

__all__ = ["Chats"]
