"""What `/metrics` reports. No label comes from a client, so the series are few and fixed."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from tilework.llm.request import Request

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    """Each app has a registry of its own, since a process may hold several."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = self._counter("requests", "Requests that ended.", "endpoint", "status")
        self.embedded_tokens = self._counter("embedded_tokens", "Tokens of embedded texts.")
        self._prompt_tokens = self._counter("prompt_tokens", "Tokens of prompts.")
        self._cached_tokens = self._counter("cached_tokens", "Those that the prefix cache had.")
        self._generated_tokens = self._counter("generated_tokens", "Tokens that were generated.")
        self.request_seconds = self._histogram("request", "From arrival to the end.", "endpoint")
        self.first_token_seconds = self._histogram("first_token", "To a stream's first token.")

    def gauge(self, name: str, text: str, value: Callable[[], float]) -> None:
        Gauge(f"tilework_{name}", text, registry=self.registry).set_function(value)

    def count_tokens(self, request: Request) -> None:
        """Those of a request that is over, even if its client left."""
        if generated := request.seen - request.prompt_tokens:
            self._prompt_tokens.inc(request.prompt_tokens)
            self._cached_tokens.inc(request.cached_tokens)
            self._generated_tokens.inc(generated)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"tilework_{name}", text, labels, registry=self.registry)

    def _histogram(self, name: str, text: str, *labels: str) -> Histogram:
        name = f"tilework_{name}_seconds"
        return Histogram(name, text, labels, registry=self.registry, buckets=_SECONDS)
