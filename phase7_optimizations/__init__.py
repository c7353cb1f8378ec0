"""Phase 7: FlashAttention, Triton kernels, CUDA graphs and tensor parallelism."""
