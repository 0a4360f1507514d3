"""Timing on a GPU, against a stand-in for `torch.cuda` whose clock only its kernels advance."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from tilewright.profiling.clocks import Clock, Times

GPU = torch.device("cuda", 0)


@pytest.fixture
def card(monkeypatch):
    card = SimpleNamespace(milliseconds=0, graph=None, is_ahead_of_the_host=False)

    def submit(action):
        card.graph.nodes.append(action) if card.graph else action()

    def wait():
        assert card.graph is None, "waiting spoils a capture"

    class Event:
        def __init__(self, enable_timing, external=False):
            self.external = external

        def record(self, stream):
            assert self.external == bool(card.graph)
            submit(lambda: setattr(self, "at", card.milliseconds))

        def query(self):
            return wait() or card.is_ahead_of_the_host

        def synchronize(self):
            wait()

        def elapsed_time(self, end):
            return end.at - self.at

    class Graph:
        def capture_begin(self):
            card.graph, self.nodes = self, []

        def capture_end(self):
            card.graph = None

        def replay(self):
            for node in self.nodes:
                node()

    card.kernel = lambda length: lambda: submit(lambda: setattr(card, "milliseconds", card.milliseconds + length))
    stand_ins = {"Event": Event, "CUDAGraph": Graph, "device": nullcontext, "_sleep": lambda _: card.kernel(100)()}
    stand_ins["current_stream"] = lambda device=None: SimpleNamespace(synchronize=wait)
    stand_ins["is_current_stream_capturing"] = lambda: bool(card.graph)
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch.version, "hip", None)
    return card


def test_a_launch_for_which_the_card_waited_takes_the_time_of_the_others(card):
    clock, times = Clock(), Times()
    for length, card.is_ahead_of_the_host in (50, True), (2, False), (4, False):
        clock.time(card.kernel(length), GPU, times)
    clock.finish()
    assert (times.launches, times.total) == (3, pytest.approx(0.009))


def test_a_captured_launch_counts_at_each_replay_and_not_at_its_capture(card):
    clock, first, second, replay = Clock(), Times(), Times(), torch.cuda.CUDAGraph.replay
    with clock.watching_graphs():
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        assert not clock.may_wait_for(GPU)
        clock.time(card.kernel(2), GPU, first)
        card.kernel(30)()
        clock.time(card.kernel(5), GPU, second)
        graph.capture_end()
        assert first.launches == 0
        for _ in range(3):
            graph.replay()
    assert (first.launches, first.total, second.total) == (3, pytest.approx(0.006), pytest.approx(0.015))
    assert torch.cuda.CUDAGraph.replay is replay
