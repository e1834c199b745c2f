"""Time two models against each other, and say how sure the result is."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

# TorchScript profiles the first calls and compiles after them, and cuDNN and oneDNN choose their kernels.
WARM_UP_CALLS = 4
SHORTEST_TIMING = 0.02
FEWEST_ROUNDS = 11
MOST_ROUNDS = 41
SECONDS_FOR_ROUNDS = 12
# The chance that a rewrite which changes nothing seems to win.
FALSE_WIN = 0.01
LEAST_GAIN = 1.01
# A race for --tune ends after so many rounds if each was clearly lost.
ROUNDS_TO_LOSE = 5
CLEAR_LOSS = 0.95
CLEAR_GAIN = 1.1


@dataclass(frozen=True)
class Race:
    """The seconds per call in each round."""

    before: Sequence[float]
    after: Sequence[float]

    @property
    def speedup(self) -> float:
        return statistics.median(self._ratios)

    @property
    def interval(self) -> tuple[float, float]:
        """Where the true speedup lies, by the sign test, which assumes nothing about the shape of the noise."""
        ratios = self._ratios
        rounds = len(ratios)
        beyond = 0
        while sum(math.comb(rounds, count) for count in range(beyond + 2)) <= FALSE_WIN * 2**rounds:
            beyond += 1
        return ratios[beyond], ratios[-1 - beyond]

    @property
    def shown_speedup(self) -> float:
        return round(self.speedup, 3)

    @property
    def shown_interval(self) -> list[float]:
        return [round(bound, 3) for bound in self.interval]

    @property
    def is_won(self) -> bool:
        return self.interval[0] > 1 and self.speedup >= LEAST_GAIN

    @property
    def is_decided(self) -> bool:
        """Whether further rounds would hardly change who wins."""
        rounds = len(self.before)
        if rounds < FEWEST_ROUNDS:
            return rounds >= ROUNDS_TO_LOSE and self._ratios[-1] < CLEAR_LOSS
        least, most = self.interval
        shows_no_gain = rounds > MOST_ROUNDS // 2 and self.speedup <= 1
        return most < LEAST_GAIN or least > CLEAR_GAIN or shows_no_gain

    @property
    def _ratios(self) -> list[float]:
        return sorted(old / new for old, new in zip(self.before, self.after, strict=True))


def race(
    before: Callable[[], object], after: Callable[[], object], device: torch.device, *, ends_once_decided: bool = False
) -> Race:
    """The two take turns at going first, so that neither drift nor a warm cache favours one."""
    seconds_before: list[float] = []
    seconds_after: list[float] = []
    sides = [(before, seconds_before), (after, seconds_after)]
    with torch.no_grad():
        warm = [_seconds_when_warm(before, device), _seconds_when_warm(after, device)]
        repeats = math.ceil(SHORTEST_TIMING / max(*warm, 1e-6))
        affordable_rounds = int(SECONDS_FOR_ROUNDS / (sum(warm) * repeats))
        for _ in range(min(max(affordable_rounds, FEWEST_ROUNDS), MOST_ROUNDS)):
            sides.reverse()
            for call, seconds in sides:
                seconds.append(seconds_per_call(call, repeats, device))
            if ends_once_decided and Race(seconds_before, seconds_after).is_decided:
                break
    return Race(seconds_before, seconds_after)


def _seconds_when_warm(call: Callable[[], object], device: torch.device) -> float:
    timings = [seconds_per_call(call, 1, device) for _ in range(WARM_UP_CALLS)]
    return timings[-1]


def milliseconds(seconds: Sequence[float]) -> float:
    """The median, as the report has it."""
    return round(1000 * statistics.median(seconds), 4)


def seconds_per_call(call: Callable[[], object], repeats: int, device: torch.device) -> float:
    _wait_for(device)
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    _wait_for(device)
    return (time.perf_counter() - started) / repeats


def _wait_for(device: torch.device) -> None:
    """A GPU call returns once its work is queued."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
