"""Phase 3: keep each token's keys and values, and run several requests as one padded batch."""
