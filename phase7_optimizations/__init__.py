"""Phase 7: the same engine on fast kernels, CUDA graphs, several devices and speculation."""
