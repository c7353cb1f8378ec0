"""Electives: the rest of the engine, in tracks."""
