"""The generation loop. One step is schedule, run, update.

The batch is made up afresh for every step (continuous batching). A request leaves the moment it is
done, and one that arrives between two steps can take part in the next.
"""

import secrets
import threading
import time
from collections import Counter
from collections.abc import Generator

from .common.checks import check_int
from .common.process import refuse_forked_process
from .engine_config import EngineConfig
from .loading.hub import find_model
from .model.model_config import read_config
from .outputs import CompletionOutput, RequestOutput
from .runner import Runner
from .sampling_params import SamplingParams
from .scheduling.plan import Plan
from .scheduling.request import Request, Sample
from .scheduling.scheduler import Scheduler
from .scheduling.stats import Stats, StepTrace
from .text.prompts import Prompt, check_room, encode_prompt
from .text.tokenizer import Tokenizer


class Engine:
    def __init__(self, config: EngineConfig) -> None:
        refuse_forked_process()
        need_weights = config.load_format != "dummy"
        folder = find_model(config.model, need_weights, config.revision)
        self.config = config
        self.tokenizer = Tokenizer.load(folder)
        self.model_config = read_config(folder)
        self.max_model_len = config.length_limit(self.model_config.max_positions)
        self.runner = Runner(config, folder)
        self.scheduler = Scheduler(config, self.runner.max_kv_tokens)
        self.requests: dict[str, list[Request]] = {}  # unfinished prompts, each with its n samples
        self.lock = threading.RLock()  # held by the thread whose turn it is to drive the engine
        self.stats = Stats()
        self.trace: list[StepTrace] = []

    def new_request(self, request_id: str, prompt: Prompt, params: SamplingParams) -> Request:
        """Check a prompt and work out when its answer must end."""
        refuse_forked_process()
        self._check_unused(request_id)
        if not isinstance(params, SamplingParams):
            raise ValueError(f"expected SamplingParams, got {params!r}")
        check_int("logprobs", params.logprobs or 0, 0, self.model_config.vocab_size)
        token_ids = encode_prompt(prompt, self.tokenizer, self.model_config.vocab_size)
        check_room(len(token_ids), "max_model_len", self.max_model_len)
        check_room(len(token_ids), "max_kv_tokens", self.scheduler.kv.capacity)
        # Within this limit a request always fits once it has the cache to itself.
        limit = min(self.max_model_len, self.scheduler.kv.capacity)
        eos_token_ids = frozenset() if params.ignore_eos else self.model_config.eos_token_ids
        request, *forks = [
            Request(
                request_id=request_id,
                params=params,
                prompt=prompt if isinstance(prompt, str) else None,
                prompt_token_ids=token_ids,
                token_ids=list(token_ids),
                stop_token_ids=eos_token_ids,
                max_length=min(limit, len(token_ids) + (params.max_tokens or limit)),
                seed=secrets.randbits(64) if params.seed is None else int(params.seed) % 2**64,
                index=index,
            )
            for index in range(params.n)
        ]
        request.forks = forks
        return request

    def add_request(self, request_id: str, prompt: Prompt, params: SamplingParams) -> None:
        self.enqueue(self.new_request(request_id, prompt, params))

    def enqueue(self, request: Request) -> None:
        self._check_unused(request.request_id)
        self.requests[request.request_id] = [request, *request.forks]
        self.scheduler.add(request)

    def _check_unused(self, request_id: str) -> None:
        if request_id in self.requests:
            raise ValueError(f"request id {request_id!r} is already in use")

    def abort_request(self, request_id: str) -> None:
        """Drop a request and free its memory. An unknown or finished id is ignored."""
        samples = self.requests.pop(request_id, [])
        # Until it has forked, the scheduler knows only the first sample.
        for request in samples[:1] if samples and samples[0].forks else unfinished(samples):
            self.scheduler.remove(request)

    def has_unfinished_requests(self) -> bool:
        return bool(self.requests)

    def run(self, requests: list[Request]) -> Generator[RequestOutput, None, None]:
        """Yield these requests' answers as they grow. Closing the generator aborts what is left."""
        if self.requests:
            raise ValueError(
                f"the engine has {len(self.requests)} unfinished requests, whose answers would be "
                "lost: step() them to their end or abort them first"
            )
        try:
            for request in requests:
                self.enqueue(request)
            while self.requests:
                yield from self.step()
        finally:
            for request in requests:
                self.abort_request(request.request_id)

    def step(self) -> list[RequestOutput]:
        """Make one forward call. Return the answer so far of each request that gained a token."""
        if not self.requests:
            return []
        before, lengths = {}, {}
        try:
            started = time.perf_counter()
            plan = self.scheduler.schedule()
            samples = self.runner.run(plan)
            before = {r.request_id: self.requests[r.request_id] for r, _ in samples}
            lengths = {request: len(request.token_ids) for request, _ in samples}
            return self._update(plan, samples, started)
        except BaseException:
            # Ctrl-C can land anywhere, and leave the cache half written or an answer half updated.
            # So the step is undone. All else can be computed again from the tokens before it.
            for request, length in lengths.items():
                request.rewind(length)
            self.requests = before | self.requests
            self.scheduler.restart([r for g in self.requests.values() for r in unfinished(g)])
            raise

    def _update(
        self, plan: Plan, samples: list[tuple[Request, Sample]], started: float
    ) -> list[RequestOutput]:
        """Take in the step's results, record it, and retire the requests that ended."""
        gained = self._hand_out(plan, samples)
        self._record(plan, gained, started)
        self._fork_and_retire(plan)
        return self._answers(gained)

    def _hand_out(self, plan: Plan, samples: list[tuple[Request, Sample]]) -> list[Request]:
        """Note what was computed and append the new tokens. Return the request of each."""
        for chunk in plan.chunks:
            chunk.request.num_computed_tokens = chunk.end
        for request, sample in samples:
            request.append(sample)
        return [request for request, _ in samples]

    def _fork_and_retire(self, plan: Plan) -> None:
        """In this order: a first sample that ends at once still passes its blocks to the others."""
        for chunk in plan.chunks:
            request = chunk.request
            if request.forks and chunk.end >= len(request.prompt_token_ids):
                self.scheduler.fork(request)
            if request.finish_reason is not None:
                self.scheduler.remove(request)

    def _answers(self, gained: list[Request]) -> list[RequestOutput]:
        """One output for each prompt, however many of its samples gained a token."""
        prompts = {r.request_id: self.requests[r.request_id] for r in gained}
        for request in gained:
            if request.finish_reason is not None and not unfinished(prompts[request.request_id]):
                self.requests.pop(request.request_id, None)
        return [
            self._output(samples)
            for request_id, samples in prompts.items()
            if samples[0].streamed or request_id not in self.requests
        ]

    def _record(self, plan: Plan, gained: list[Request], started: float) -> None:
        kv, name = self.scheduler.kv, self._name
        traced = self.scheduler.running if self.config.trace else []  # tables are slow to copy
        step = StepTrace(
            seconds=time.perf_counter() - started,
            computed={name(chunk.request): len(chunk.token_ids) for chunk in plan.chunks},
            generated=dict(Counter(name(r) for r in gained if r.finish_reason != "error")),
            kv_used=kv.used_tokens(self.scheduler.running),
            kv_reserved=kv.reserved_tokens,
            preempted=[name(request) for request in plan.preempted],
            swapped_out=[name(request) for request in plan.preempted if request.swap_blocks],
            cached_tokens=plan.cached_tokens,
            moves=plan.moves,
            block_tables={name(r): list(r.blocks) for r in traced},
        )
        self.stats.add_step(step)
        if self.config.trace:
            self.trace.append(step)

    def _name(self, request: Request) -> str:
        """Its key in a trace. Sample 1 of "a" must not be taken for a request called "a/1"."""
        if not request.index:
            return request.request_id
        name = request.name
        while name in self.requests:
            name += "'"
        return name

    def _output(self, samples: list[Request]) -> RequestOutput:
        first, completions = samples[0], list(map(self._completion, samples))
        return RequestOutput(
            first.request_id,
            first.prompt_token_ids,
            completions,
            first.num_cached_tokens,
            first.prompt,
        )

    def _completion(self, request: Request) -> CompletionOutput:
        token_ids = request.output_token_ids
        text = self.tokenizer.decode(token_ids)
        logprobs = None if request.params.logprobs is None else list(request.logprobs)
        return CompletionOutput(text, token_ids, request.finish_reason, logprobs, request.index)


def unfinished(samples: list[Request]) -> list[Request]:
    return [request for request in samples if request.finish_reason is None]
