"""The time budget's arithmetic, on a clock that only the work moves."""

from types import SimpleNamespace

from stoutflow.compare import schedule
from stoutflow.compare.schedule import OutOfTime


class Clock:
    start_seconds = 0

    def __init__(self, budget):
        self.now, self.budget = 0.0, budget

    @property
    def remaining(self):
        return self.budget - self.now

    def run(self, seconds, work, candidate, fold, size):
        cost, limit = candidate.cost(size), min(seconds, self.remaining)
        self.now += min(cost, limit)
        if cost > limit:
            raise OutOfTime("late")
        return SimpleNamespace(seconds=cost, figures={"fit_seconds": cost}, given=(fold, size))


def test_slow_recipes_are_subsampled_and_hopeless_ones_left_out(monkeypatch):
    clock = Clock(300)
    monkeypatch.setattr(schedule, "time", SimpleNamespace(monotonic=lambda: clock.now))
    costs = {
        "hopeless": lambda rows: 1e6,
        "quadratic": lambda rows: (rows / 4000) ** 2,
        "linear": lambda rows: rows / 1000,
        "quick": lambda rows: rows / 1e5,
    }
    candidates = [SimpleNamespace(name=name, cost=cost, entry=True) for name, cost in costs.items()]
    experiment = SimpleNamespace(splits=range(5), training_rows=128_000, fewest_rows=0)
    runs, left_out = schedule.run_all(clock, experiment, candidates, lambda *_: None)
    assert list(left_out) == ["hopeless"]
    sizes = {run.candidate.name: run.size for run in runs}
    assert sizes["quick"] == 128_000
    assert 2_000 < sizes["linear"] < 128_000
    assert 2_000 < sizes["quadratic"] < 128_000
    for run in runs:
        assert [trial.given for trial in run.trials] == [(fold, run.size) for fold in range(5)]
