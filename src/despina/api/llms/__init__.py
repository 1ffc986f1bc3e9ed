"""What the routes of the OpenAI and Anthropic APIs have in common."""
