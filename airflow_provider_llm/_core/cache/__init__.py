"""The stored answers: how they are kept, and found again."""
