"""Tables that a language model learns from: chats, prompts with answers, pairs and texts."""
