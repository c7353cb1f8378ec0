"""The engine behind OpenAI's HTTP API.

    protocol -> admission -> engine_loop -> job -> responses -> app
    fields      tokens       steps          mail   JSON         the wire

Importing this package loads the web stack, which `import stepllm` does not.

May import: common, text, sampling_params, scheduling, outputs, engine, llm, protocol.
"""

from .run import background_server

__all__ = ["background_server"]
