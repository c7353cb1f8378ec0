"""OpenVINO GenAI as an entrant: `python openvino_peer.py FILE.gguf THREADS default|float32`.

OpenVINO lives in an environment of its own, so this script imports nothing from the repository.
Each line of its input is a workload, as a JSON list of `[prompt token ids, tokens to produce]`.
It answers with `result: ` and a JSON object of the seconds taken and the length of each answer.
"""

import json
import sys
import time
from typing import Any

import numpy as np

FLOAT32 = {
    "INFERENCE_PRECISION_HINT": "f32",
    "KV_CACHE_PRECISION": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,  # or activations become 8-bit beside quantized weights
}


def load(file: str, threads: int, float32: bool) -> Any:
    import openvino_genai

    scheduler = openvino_genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    scheduler.max_num_batched_tokens = 256
    # 32 tokens each, enough for every workload. Left unset, the cache would grow while timed.
    scheduler.num_kv_blocks = 512
    properties = {"INFERENCE_NUM_THREADS": threads} | (FLOAT32 if float32 else {})
    return openvino_genai.ContinuousBatchingPipeline(file, scheduler, "CPU", properties)


def main() -> None:
    from openvino import Tensor
    from openvino_genai import GenerationConfig

    file, threads, precision = sys.argv[1:]
    pipeline = load(file, int(threads), precision == "float32")
    for line in sys.stdin:
        jobs = json.loads(line)
        prompts = [Tensor(np.array([ids], dtype=np.int64)) for ids, _ in jobs]
        settings = [
            GenerationConfig(max_new_tokens=length, do_sample=False, ignore_eos=True)
            for _, length in jobs
        ]
        start = time.perf_counter()
        answers = pipeline.generate(prompts, settings)
        seconds = time.perf_counter() - start
        lengths = [len(answer.m_generation_ids[0]) for answer in answers]
        print("result:", json.dumps({"seconds": seconds, "lengths": lengths}), flush=True)


if __name__ == "__main__":
    main()
