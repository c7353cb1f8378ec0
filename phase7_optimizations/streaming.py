"""Print an answer while it is being written."""

import time
from contextlib import closing

from .stepllm import LLM, RequestOutput, SamplingParams


def prompt_ids(llm: LLM, prompt: str) -> list[int]:
    """A chat model gets the prompt as a user's message. Any other model continues it."""
    if llm.engine.chat_template.source is None:
        return llm.tokenizer.encode(prompt)
    # Qwen3 thinks aloud at length unless told not to. Other templates ignore the switch.
    return llm.encode_chat([{"role": "user", "content": prompt}], {"enable_thinking": False})


def stream(llm: LLM, prompt: str, max_tokens: int) -> RequestOutput:
    """Print the greedy answer as it grows, then how long it took."""
    params = SamplingParams(temperature=0, max_tokens=max_tokens)
    request = llm.engine.new_request("stream", prompt_ids(llm, prompt), params)
    print(prompt, end="" if llm.engine.chat_template.source is None else "\n\n", flush=True)
    shown, times = 0, [time.perf_counter()]
    with closing(llm.engine.run([request])) as progress:
        for result in progress:
            times.append(time.perf_counter())
            text = result.outputs[0].text
            print(text[shown:], end="", flush=True)  # the text only ever grows
            shown = len(text)

    answer = result.outputs[0]
    report = f"{len(answer.token_ids)} tokens, the first after {times[1] - times[0]:.2f} s"
    if len(times) > 2:
        report += f", then {(len(answer.token_ids) - 1) / (times[-1] - times[1]):.1f} a second"
    if answer.finish_reason == "length":
        report += "; cut off at the length limit"
    print(f"\n\n[{report}]")
    return result
