"""What several test modules share with test_vendor_replies."""

HIGHER = (
    "Could not finish the message because max_tokens or model output limit was reached. "
    "Please try again with higher max_tokens."
)
