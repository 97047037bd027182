"""The metrics at /metrics, under today's names and the older ones."""

import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import Metric

from vllm.api import AT_START, NumericalError, combined
from vllm_serve.engine.async_llm import AsyncLLM
from vllm_serve.metrics.stats import FinishedRequest, StatsReport

# fmt: off
_TOKEN_SECONDS = (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4,
                  0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_FIRST_SECONDS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5,
                  10, 20, 40, 80, 160, 640, 2560)
_SECONDS = (0.01, 0.05, 0.1, 0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240,
            480, 960, 1920, 7680)
# fmt: on
_TOKENS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]

_HISTOGRAMS: dict[str, tuple[str, Sequence[float]]] = {
    "time_to_first_token_seconds": ("From arrival to the first token.", _FIRST_SECONDS),
    "inter_token_latency_seconds": ("Between a sequence's tokens.", _TOKEN_SECONDS),
    "request_time_per_output_token_seconds": ("A request's mean of that.", _TOKEN_SECONDS),
    "e2e_request_latency_seconds": ("From arrival to the end.", _SECONDS),
    "request_queue_time_seconds": ("Waiting to run.", _SECONDS),
    "request_prefill_time_seconds": ("From then to the first token.", _SECONDS),
    "request_decode_time_seconds": ("From the first token to the last.", _SECONDS),
    "request_inference_time_seconds": ("Prefill plus decode.", _SECONDS),
    "request_prompt_tokens": ("Tokens in a prompt.", _TOKENS),
    "request_generation_tokens": ("Tokens in a completion.", _TOKENS),
    "request_max_num_generation_tokens": ("Tokens in a request's longest completion.", _TOKENS),
    "request_prefill_kv_computed_tokens": ("Those of a prompt that no cache had.", _TOKENS),
    "request_params_n": ("Sequences in a request.", (1, 2, 5, 10, 20)),
    "request_params_max_tokens": ("A request's max_tokens.", _TOKENS),
    "iteration_tokens_total": ("Tokens computed in a step.", [1, *(2**i for i in range(3, 15))]),
}
_OLDER_NAMES = {
    "kv_cache_usage_perc": "gpu_cache_usage_perc",
    "prefix_cache_queries": "gpu_prefix_cache_queries",
    "prefix_cache_hits": "gpu_prefix_cache_hits",
    "inter_token_latency_seconds": "time_per_output_token_seconds",
}
_COMPLETED = "stop", "length", "repetition"
_RATE_SECONDS = 5

_Sample = tuple[str, dict[str, str], float]  # A suffix for the name, labels and a value.


class _Histogram:
    """Unlike the library's, it takes a whole step's equal values at once."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._counts, self._sum = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float, count: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += count
        self._sum += value * count

    def samples(self) -> list[_Sample]:
        bounds = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        pairs = zip(bounds, accumulate(self._counts), strict=True)
        buckets: list[_Sample] = [("_bucket", {"le": bound}, count) for bound, count in pairs]
        return [*buckets, ("_count", {}, sum(self._counts)), ("_sum", {}, self._sum)]


class _Totals:
    """One engine's."""

    def __init__(self) -> None:
        self.stats = AT_START
        self.histograms = {name: _Histogram(row[1]) for name, row in _HISTOGRAMS.items()}
        self.reasons = Counter(dict.fromkeys(["stop", "length", "abort", "error"], 0))
        self.read = self.written = self.corrupted = 0
        self.lately: deque[list[int]] = deque(maxlen=_RATE_SECONDS + 1)  # [second, read, written]

    def record(self, report: StatsReport) -> None:
        self.stats, histograms = report.stats, self.histograms
        self.read += report.prompt_tokens
        self.written += report.generation_tokens
        second = int(time.monotonic())
        if not self.lately or self.lately[-1][0] != second:
            self.lately.append([second, 0, 0])
        self.lately[-1][1] += report.prompt_tokens
        self.lately[-1][2] += report.generation_tokens
        for tokens in report.step_tokens:
            histograms["iteration_tokens_total"].observe(tokens)
        for seconds in report.first_token_seconds:
            histograms["time_to_first_token_seconds"].observe(seconds)
        for seconds, count in report.inter_token_seconds:
            histograms["inter_token_latency_seconds"].observe(seconds, count)
        for request in report.finished:
            self.reasons.update(request.finish_reasons)
            self.corrupted += isinstance(request.error, NumericalError)
            if request.finish_reasons[0] in _COMPLETED and request.metrics.first_token_ts:
                for name, value in _measures(request):
                    histograms[name].observe(value)

    def rows(self, asleep: bool) -> Iterator[tuple[str, str, str, list[_Sample]]]:
        """Each metric's name, type, meaning and samples."""
        stats, now = self.stats, int(time.monotonic())
        recent = [row for row in self.lately if now - _RATE_SECONDS <= row[0] < now]
        read, written = (sum(row[i] for row in recent) / _RATE_SECONDS for i in (1, 2))
        drafts, draft_tokens, accepted = stats.drafts or (0, 0, [])
        hit_rate = stats.prefix_hits / max(stats.prefix_queries, 1)
        cached = stats.prefix_hits + stats.external_hits
        asked = 0 if stats.connector is None else stats.prefix_queries - stats.prefix_hits
        for name, meaning, value in (
            ("num_requests_running", "Sequences in the batch.", stats.num_running),
            ("num_requests_waiting", "Sequences in the queue.", stats.num_waiting),
            ("kv_cache_usage_perc", "The share of the cache in use, 0 to 1.", stats.cache_usage),
            ("gpu_prefix_cache_hit_rate", "Hits over queries, since the start.", hit_rate),
            ("avg_prompt_throughput_toks_per_s", "Over the last 5 s.", read),
            ("avg_generation_throughput_toks_per_s", "Over the last 5 s.", written),
            ("num_requests_swapped", "Always 0: nothing is swapped.", 0),
            ("cpu_cache_usage_perc", "Always 0: nothing is swapped.", 0),
        ):
            yield name, "gauge", meaning, [("", {}, value)]
        for name, meaning, value in (
            ("prompt_tokens", "Prompt tokens read, cached ones included.", self.read),
            ("generation_tokens", "Tokens generated.", self.written),
            ("prefix_cache_queries", "Tokens looked up in the prefix cache.", stats.prefix_queries),
            ("prefix_cache_hits", "Tokens found there.", stats.prefix_hits),
            ("external_prefix_cache_queries", "Others, sought through a connector.", asked),
            ("external_prefix_cache_hits", "Tokens found that way.", stats.external_hits),
            ("prompt_tokens_cached", "Tokens found either way.", cached),
            ("corrupted_requests", "Requests whose logits weren't finite.", self.corrupted),
            ("num_preemptions", "Sequences sent back to the queue.", stats.preemptions),
            ("spec_decode_num_drafts", "Speculative drafts.", drafts),
            ("spec_decode_num_draft_tokens", "Tokens in them.", draft_tokens),
            ("spec_decode_num_accepted_tokens", "Those that were accepted.", sum(accepted)),
        ):
            yield name, "counter", meaning, [("_total", {}, value)]
        for name, value in (stats.connector or {}).items():
            yield name, "counter", "Counted by the cache connector.", [("_total", {}, value)]
        sources = {
            "local_compute": stats.prefix_queries - cached,
            "local_cache_hit": stats.prefix_hits,
            "external_kv_transfer": stats.external_hits,
        }
        by_source = _labelled("_total", "source", sources)
        yield "prompt_tokens_by_source", "counter", "Where their KV came from.", by_source
        waits = {"capacity": stats.num_waiting - stats.num_loading, "deferred": stats.num_loading}
        by_reason = _labelled("", "reason", waits)
        yield "num_requests_waiting_by_reason", "gauge", "For room, or for a transfer.", by_reason
        states = {"awake": int(not asleep), "weights_offloaded": 0, "discard_all": int(asleep)}
        by_state = _labelled("", "sleep_state", states)
        yield "engine_sleep_state", "gauge", "1 for the state that it is in.", by_state
        if accepted:
            each: list[_Sample] = [
                ("_total", {"position": str(i)}, n) for i, n in enumerate(accepted)
            ]
            yield "spec_decode_num_accepted_tokens_per_pos", "counter", "By place in a draft.", each
        ends = _labelled("_total", "finished_reason", self.reasons)
        yield "request_success", "counter", "Sequences that have ended.", ends
        for name, histogram in self.histograms.items():
            yield name, "histogram", _HISTOGRAMS[name][0], histogram.samples()


class Prometheus:
    """A stats sink. It has a registry of its own, so two servers can share a process."""

    def __init__(self, engine: AsyncLLM, model_name: str) -> None:
        self._model_name, self._lora = model_name, engine.vllm_config.lora_config
        replicas = engine.vllm_config.parallel_config.data_parallel_size
        self._engines = [_Totals() for _ in range(replicas)]
        cache = engine.vllm_config.cache_config
        settings = {**vars(cache), "block_size": engine.info.block_size}
        settings |= {"num_gpu_blocks": engine.info.num_blocks, "engine": 0}
        self._cache_labels = {name: str(value) for name, value in settings.items()}
        self.asleep = False
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def record(self, report: StatsReport) -> None:
        self._engines[report.engine].record(report)

    def render(self) -> bytes:
        return generate_latest(self.registry)

    def collect(self) -> Iterator[Metric]:
        metrics: dict[str, Metric] = {}
        for engine, totals in enumerate(self._engines):
            own = {"model_name": self._model_name, "engine": str(engine)}
            for today, kind, meaning, samples in totals.rows(self.asleep):
                for name in filter(None, [today, _OLDER_NAMES.get(today)]):
                    metric = metrics.setdefault(name, Metric(f"vllm:{name}", meaning, kind))
                    for suffix, labels, value in samples:
                        metric.add_sample(metric.name + suffix, own | labels, value)
        yield from metrics.values()
        yield _gauge("cache_config_info", "The cache's settings.", self._cache_labels, 1)
        stats = combined([totals.stats for totals in self._engines])
        running, waiting = map(",".join, stats.adapters or ([], []))
        adapters = {"running_lora_adapters": running, "waiting_lora_adapters": waiting}
        adapters["max_lora"] = str(self._lora.max_loras if self._lora else 0)
        yield _gauge(
            "lora_requests_info", "Adapters in use, as of this time.", adapters, time.time()
        )


def _labelled(suffix: str, label: str, values: Mapping[str, float]) -> list[_Sample]:
    return [(suffix, {label: name}, value) for name, value in values.items()]


def _gauge(name: str, meaning: str, labels: dict[str, str], value: float) -> Metric:
    metric = Metric(f"vllm:{name}", meaning, "gauge")
    metric.add_sample(metric.name, labels, value)
    return metric


def _measures(request: FinishedRequest) -> Iterator[tuple[str, float]]:
    times, longest = request.metrics, max(request.generation_tokens)
    decode = times.last_token_ts - times.first_token_ts
    yield "e2e_request_latency_seconds", times.last_token_time - times.arrival_time
    yield "request_queue_time_seconds", times.scheduled_ts - times.queued_ts
    yield "request_prefill_time_seconds", times.first_token_ts - times.scheduled_ts
    yield "request_decode_time_seconds", decode
    yield "request_inference_time_seconds", times.last_token_ts - times.scheduled_ts
    if longest > 1:
        yield "request_time_per_output_token_seconds", decode / (longest - 1)
    yield "request_prompt_tokens", request.prompt_tokens
    for tokens in request.generation_tokens:
        yield "request_generation_tokens", tokens
    yield "request_max_num_generation_tokens", longest
    yield "request_prefill_kv_computed_tokens", request.prompt_tokens - request.cached_tokens
    yield "request_params_n", len(request.generation_tokens)
    yield "request_params_max_tokens", request.max_tokens
