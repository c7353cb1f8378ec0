"""Small helpers that know nothing of language models.

May import: nothing.
"""
