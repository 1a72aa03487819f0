"""A table job from its arguments to its receipt. Every runtime leads here."""
