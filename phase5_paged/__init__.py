"""Phase 5: keep the KV cache in fixed-size blocks that requests can share."""
