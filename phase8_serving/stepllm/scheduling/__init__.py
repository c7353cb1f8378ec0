"""Requests, and the books that are kept on them. Plain Python: no torch.

May import: text, engine_config, sampling_params.
"""
