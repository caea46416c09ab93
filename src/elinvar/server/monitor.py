"""Prometheus metrics, and one log line for each request."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from elinvar.frontend.client import EngineClient
from elinvar.frontend.subscription import Subscription
from elinvar.request.events import Event, FinishReason
from elinvar.server.calls import call_fields
from elinvar.server.options import ServerOptions
from elinvar.text.detokenizer import decode

_log = logging.getLogger("elinvar.requests")
# Decoding prompts for the log takes as long as they are, so the event loop leaves it to a thread.
_decoding = ThreadPoolExecutor(1, "log")

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_TOKENS = tuple(4**power for power in range(1, 10))


class Monitor:
    """One model's metrics. The tgi_* ones are exported only with --like-tgi."""

    def __init__(self, engine: EngineClient, options: ServerOptions) -> None:
        registry = prometheus.CollectorRegistry()
        registry.register(_EngineState(engine, options.like_tgi))
        self.registry = registry
        self.engine = engine
        self.log_prompts = options.log_prompts

        def histogram(name: str, text: str, buckets: tuple[float, ...] = _SECONDS) -> prometheus.Histogram:
            shown = options.like_tgi or not name.startswith("tgi_")
            return prometheus.Histogram(name, text, buckets=buckets, registry=registry if shown else None)

        def counter(name: str, text: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(name, text, labels, registry=registry)

        def tgi_count(name: str, text: str) -> prometheus.Gauge:
            # A Counter would get the suffix _total, which TGI's names lack.
            return prometheus.Gauge(name, text, registry=registry if options.like_tgi else None)

        self.first_token = histogram(
            "elinvar_time_to_first_token_seconds", "From submission to a sample's first event."
        )
        self.pause = histogram("elinvar_token_pause_seconds", "Between two tokens of a streamed sample.")
        self.duration = histogram("elinvar_request_seconds", "From submission to a request's last event.")
        self.finished = counter("elinvar_finished_samples", "Samples that have ended.", "reason")
        self.requests = counter("elinvar_requests", "Requests that were accepted.", "protocol")
        self.tokens = counter(
            "elinvar_tokens", "Tokens of finished requests; cached ones are among the prompt's.", "kind"
        )
        self.tgi_count = tgi_count("tgi_request_count", "Requests that were accepted.")
        self.tgi_success = tgi_count("tgi_request_success", "Requests that succeeded.")
        self.tgi_duration = histogram("tgi_request_duration", "Seconds for a request.")
        self.tgi_queue = histogram("tgi_request_queue_duration", "Seconds until its first token.")
        self.tgi_inference = histogram("tgi_request_inference_duration", "Seconds after its first token.")
        self.tgi_per_token = histogram("tgi_request_mean_time_per_token_duration", "Seconds for each token.")
        self.tgi_input = histogram("tgi_request_input_length", "Prompt tokens.", _TOKENS)
        self.tgi_generated = histogram("tgi_request_generated_tokens", "Generated tokens.", _TOKENS)

    def watch(
        self, subscription: Subscription, protocol: str, request_id: str, streamed: bool
    ) -> Callable[[int, Event], None]:
        """Counts a request, and returns the listener for its events."""
        self.requests.labels(protocol).inc()
        self.tgi_count.inc()
        return _Watcher(self, subscription, protocol, request_id, streamed)


class _Watcher:
    """Follows one request, also after its client has gone."""

    def __init__(
        self, monitor: Monitor, subscription: Subscription, protocol: str, request_id: str, streamed: bool
    ) -> None:
        self._monitor = monitor
        self._subscription = subscription
        self._identity = {"id": request_id[:128], "protocol": protocol, **call_fields()}
        self._streamed = streamed
        self._last_seen: dict[tuple[int, int], float] = {}
        self._endings: dict[tuple[int, int], FinishReason] = {}
        self._errors: set[str] = set()
        self._generated = 0
        self._cached = 0

    def __call__(self, position: int, event: Event) -> None:
        now = time.monotonic()
        sample = (position, event.index)
        if event.token_id is not None:
            self._generated += 1
            if sample not in self._last_seen:
                self._monitor.first_token.observe(now - self._subscription.submitted_at)
                if event.index == 0:
                    self._cached += event.cached_tokens
            elif self._streamed:
                self._monitor.pause.observe(now - self._last_seen[sample])
            self._last_seen[sample] = now
        if event.finish_reason:
            self._monitor.finished.labels(event.finish_reason).inc()
            self._endings[sample] = event.finish_reason
            if event.finish_reason == "error":
                self._errors.add(str(event.stop_reason))
            if not self._subscription.unfinished:
                self._finish(now)

    def _finish(self, now: float) -> None:
        monitor = self._monitor
        subscription = self._subscription
        seconds = now - subscription.submitted_at
        waited = subscription.first_event_at - subscription.submitted_at
        prompt_tokens = sum(len(request.prompt) for request in subscription.requests)
        endings = [reason for _, reason in sorted(self._endings.items())]
        counts = {"prompt": prompt_tokens, "cached": self._cached, "output": self._generated}
        monitor.duration.observe(seconds)
        for kind, count in counts.items():
            monitor.tokens.labels(kind).inc(count)
        if all(reason in ("stop", "length") for reason in endings):
            monitor.tgi_success.inc()
            monitor.tgi_duration.observe(seconds)
            monitor.tgi_queue.observe(waited)
            monitor.tgi_inference.observe(seconds - waited)
            monitor.tgi_per_token.observe((seconds - waited) / max(1, self._generated))
            monitor.tgi_input.observe(prompt_tokens)
            monitor.tgi_generated.observe(self._generated)

        fields: dict[str, object] = {
            **self._identity,
            "seed": [request.seed for request in subscription.requests],
            **{f"{kind}_tokens": count for kind, count in counts.items()},
            "first_token_seconds": round(waited, 3),
            "seconds": round(seconds, 3),
            "finish_reason": endings,
        }
        if self._errors:
            fields["error"] = sorted(self._errors)
        if monitor.log_prompts:
            _decoding.submit(self._log_with_prompts, fields)
        else:
            _log.info("request", extra={"fields": fields})

    def _log_with_prompts(self, fields: dict[str, object]) -> None:
        tokenizer = self._monitor.engine.input_processor.tokenizer
        fields["prompt"] = [decode(tokenizer, request.prompt) for request in self._subscription.requests]
        _log.info("request", extra={"fields": fields})


class _EngineState(Collector):
    """The metrics that are read from the replicas' last stats at each scrape."""

    def __init__(self, engine: EngineClient, like_tgi: bool) -> None:
        self._engine = engine
        self._like_tgi = like_tgi

    def collect(self) -> Iterator[Metric]:
        replicas = self._engine.replicas

        def total(name: str) -> int:
            return sum(getattr(replica.stats, name) for replica in replicas)

        running = total("running")
        waiting = total("waiting") + self._engine.pending
        yield GaugeMetricFamily("elinvar_running_samples", "Sequences that hold KV blocks.", running)
        yield GaugeMetricFamily("elinvar_waiting_samples", "Sequences in the queue.", waiting)
        yield GaugeMetricFamily("elinvar_kv_used_tokens", "The KV cache in use.", total("used_tokens"))
        yield GaugeMetricFamily("elinvar_kv_total_tokens", "The KV cache's size.", total("total_tokens"))
        for name, field, text in [
            ("state_slots", "state_slots", "Sequences whose recurrent state fits in memory."),
            ("state_snapshots", "snapshots", "Snapshots of recurrent state that are kept."),
            ("state_max_snapshots", "max_snapshots", "The budget for snapshots."),
        ]:
            yield GaugeMetricFamily(f"elinvar_{name}", text, total(field))
        yield GaugeMetricFamily(
            "elinvar_ready_replicas",
            "Workers that can serve.",
            sum(1 for replica in replicas if replica.ready),
        )
        yield CounterMetricFamily(
            "elinvar_worker_restarts",
            "Workers that were lost.",
            sum(replica.restarts for replica in replicas),
        )
        for name, text in {
            "steps": "Forward passes.",
            "preemptions": "Sequences that gave up their blocks.",
            "cached_tokens": "Prompt tokens that were found in the cache.",
            "restored_tokens": "Prompt tokens that were read back from --prefix-cache-dir.",
            "drafted_tokens": "Tokens that speculation guessed.",
            "accepted_drafts": "Guesses that were right.",
        }.items():
            yield CounterMetricFamily(
                f"elinvar_{name}", text, sum(replica.total(name) for replica in replicas)
            )
        yield from self._residency()
        if self._like_tgi:
            yield GaugeMetricFamily("tgi_queue_size", "Sequences in the queue.", waiting)
            yield GaugeMetricFamily("tgi_batch_current_size", "Sequences that are running.", running)

    def _residency(self) -> Iterator[Metric]:
        engine = self._engine
        is_loaded = engine.state == "loaded"
        yield GaugeMetricFamily("elinvar_model_loaded", "1 while the model is in memory.", is_loaded)
        yield GaugeMetricFamily(
            "elinvar_model_memory_bytes",
            "What its weights and caches may take of the budget that several models share.",
            engine.memory_bytes if is_loaded else 0,
        )
        yield CounterMetricFamily(
            "elinvar_model_loads", "Times that it was brought into memory.", engine.loads
        )
        yield CounterMetricFamily(
            "elinvar_model_evictions", "Times that it left memory for another.", engine.evictions
        )
