"""The Chat Completions protocol, as OpenAI and the servers that imitate it speak it."""
