"""The CPU backend's benchmark, at a tiny size."""

import pytest

from benchmarks import cpu
from benchmarks.rig import WrongTokensError
from gpusample.rules import pruning


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    monkeypatch.setattr(cpu, "LISTED", 20)
    monkeypatch.setattr(cpu, "HISTORY", 100)


def test_every_workload_is_timed_beside_its_peers():
    _, _, *lines = cpu.table(2048, rows=2, turns=1)
    for line, name in zip(lines, cpu.workloads(2048), strict=True):
        title, *times = line.strip("| ").split(" | ")
        assert (title, times.count(""), len(times)) == (name, "bad words" in name, 4)


def test_wrong_tokens_are_not_timed(monkeypatch):
    monkeypatch.setattr(pruning, "winners", lambda lots: [2047] * len(lots))
    with pytest.raises(WrongTokensError, match="gpusample"):
        list(cpu.table(2048, rows=2, turns=1))
