"""Phase 1: generate text by running the whole sequence through the model for every token."""
