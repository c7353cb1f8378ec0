"""Phase 4: a scheduler that makes up a new batch at every step."""
