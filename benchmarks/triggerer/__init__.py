"""How long many triggers block their event loop."""
