"""The network, and the tensors that pass through it.

May import: common, scheduling.
"""
