"""Between the user's text and the model's token ids.

May import: nothing.
"""
