"""Phase 2: choose each token at random, within the limits that the request sets."""
