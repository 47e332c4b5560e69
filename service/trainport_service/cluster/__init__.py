"""The workers as the service knows them: who is there, and what they say."""
