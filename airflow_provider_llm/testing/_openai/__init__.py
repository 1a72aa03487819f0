"""Stand-ins for OpenAI and Azure OpenAI."""
