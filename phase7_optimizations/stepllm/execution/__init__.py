"""One model and its cache, at work on one device.

May import: common, engine_config, scheduling, sampling, model, loading, kernels.
"""
