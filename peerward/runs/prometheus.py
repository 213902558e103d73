"""Prometheus metrics, kept from a node's events."""

import math
from collections.abc import Collection
from functools import cache, partial

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    ProcessCollector,
    start_http_server,
)

from peerward.core.addresses import split
from peerward.core.errors import InputError
from peerward.core.events import Dropped, Event, Missing, RosterFollowed, RoundDone, Scored
from peerward.core.verdict import Verdict


class Metrics:
    def __init__(self, address: str, neighbours: Collection[int]) -> None:
        self._neighbours = frozenset(neighbours)
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(f"peerward_{name}", text, labels, registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"peerward_{name}", text, labels, registry=registry)

        self._round = gauge("round", "The last finished round")
        # A gauge starts at 0, which would pass for a measurement. So these are made at first use.
        self._accuracy = cache(
            partial(gauge, "accuracy_percent", "Accuracy on the node's test data")
        )
        self._loss = cache(partial(gauge, "loss", "Training loss in the last round"))
        self._metric = gauge("metric", "The task's metrics on the node's test data", "name")
        self._weight = gauge("weight", "A neighbour's weight in the last mix", "neighbour")
        self._refused = gauge("refused", "1 while a neighbour is refused or blocked", "neighbour")
        self._score = gauge("score", "A neighbour's scores in the last round", "neighbour", "name")
        self._seconds = counter("seconds", "Time spent", "phase")
        self._bytes = counter("bytes", "Bytes of states", "direction")
        self._dropped = counter("dropped", "Messages refused", "sender", "reason")
        self._missing = counter("missing", "Rounds without a neighbour", "neighbour", "reason")
        host, port = split(address)
        try:
            self._server, _ = start_http_server(port, host, registry)
        except OSError as error:
            raise InputError(f"Cannot serve metrics on {address}: {error.strerror}.") from None

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def take(self, event: Event) -> None:
        match event:
            case Scored():
                if event.accuracy is not None:
                    self._accuracy().set(event.accuracy)
                for name, value in event.metrics.items():
                    self._metric.labels(name).set(value)
            case RosterFollowed():
                self._neighbours |= set(event.neighbours)
            case Missing():
                self._missing.labels(event.sender, event.reason).inc()
            case Dropped():
                # Strangers choose their own ids, and must not be able to add series.
                sender = event.sender if event.sender in self._neighbours else "other"
                self._dropped.labels(sender, event.reason).inc(event.count)
            case RoundDone():
                self._take_round(event)

    def _take_round(self, event: RoundDone) -> None:
        self._round.set(event.round)
        if event.loss is not None:
            self._loss().set(event.loss)
        for phase, seconds in event.seconds.items():
            self._seconds.labels(phase).inc(seconds)
        self._bytes.labels("sent").inc(event.bytes_sent)
        self._bytes.labels("received").inc(event.bytes_received)
        self._score.clear()
        for node in self._neighbours:
            verdict = event.neighbours.get(node, Verdict(weight=0))
            self._weight.labels(node).set(math.nan if verdict.weight is None else verdict.weight)
            self._refused.labels(node).set(verdict.refused)
            for name, value in verdict.scores.items():
                self._score.labels(node, name).set(value)
