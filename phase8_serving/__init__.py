"""Phase 8: an OpenAI-compatible server, a command line and a benchmark tool."""
