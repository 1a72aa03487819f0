"""OpenAI's message for an answer that ran out of tokens."""

HIGHER = (
    "Could not finish the message because max_tokens or model output limit was reached. "
    "Please try again with higher max_tokens."
)
