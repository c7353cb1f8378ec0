"""Phase 6: load real checkpoints, and turn chats into tokens and tokens into text."""
