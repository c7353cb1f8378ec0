"""Structured output: before each draw, rule out the tokens that would break the answer's format.

May import: common, text, sampling_params.
"""
