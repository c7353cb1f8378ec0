"""Phase 0: a tokenizer and a transformer, written from scratch."""
