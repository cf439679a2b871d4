"""Chats on disk: one log of JSON Lines each, with its images in a folder beside it."""

from kvchat.chat.saved.log import ChatLog
from kvchat.chat.saved.store import ChatStore, ChatSummary

__all__ = ["ChatLog", "ChatStore", "ChatSummary"]
