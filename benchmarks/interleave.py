"""Times training loops against each other, each in its own process, taking turns.

A noisy machine then slows all of them alike, and each has its own peak memory.
"""

import multiprocessing
import os
import resource
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

WARM_UP_STEPS = 3
STEPS_PER_TURN = 3  # The first of them refills the caches, and is not counted.


@dataclass(frozen=True)
class Contender:
    """`train(clock)` sets up, calls `clock.start()`, and then `clock.tick()` after every step."""

    train: Callable[["Clock"], None]
    environment: dict[str, str] = field(default_factory=dict)


@dataclass
class Result:
    first_step: float  # Seconds from `clock.start()`.
    loaded_mb: float  # Peak resident memory at `clock.start()`.
    peak_mb: float = 0.0
    extra: object = None
    steps: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.steps)


def _peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


class Clock:
    """The contender's end. It blocks in `tick` while the others have their turns."""

    def __init__(self, parent: Connection) -> None:
        self._parent, self._steps = parent, 0
        self.extra: Callable[[], object] = lambda: None  # Runs once, after the memory is read.

    def start(self) -> None:
        self._loaded_mb, self._since = _peak_mb(), time.perf_counter()

    def tick(self) -> None:
        seconds = time.perf_counter() - self._since
        self._steps += 1
        if self._steps == 1:
            self._result = Result(seconds, self._loaded_mb)
        turn_step = (self._steps - WARM_UP_STEPS) % STEPS_PER_TURN
        if self._steps > WARM_UP_STEPS and turn_step != 1:
            self._result.steps.append(seconds)
        if self._steps >= WARM_UP_STEPS and turn_step == 0:
            if self._steps == WARM_UP_STEPS:
                self._result.peak_mb, self._result.extra = _peak_mb(), self.extra()
            self._parent.send(self._result)
            self._parent.recv()
        self._since = time.perf_counter()


def _serve(contender: Contender, parent: Connection) -> None:
    os.environ.update({"TF_CPP_MIN_LOG_LEVEL": "3", **contender.environment})
    try:
        contender.train(Clock(parent))
    except Exception as error:
        parent.send(f"{type(error).__name__}: {str(error).strip().splitlines()[0][:120]}")


def race(contenders: dict[str, Contender], turns: int) -> dict[str, Result | str]:
    """Each contender's result, or its error."""
    context = multiprocessing.get_context("spawn")
    pipes, processes, results = {}, [], {}
    try:
        for name, contender in contenders.items():
            pipes[name], theirs = context.Pipe()
            processes.append(context.Process(target=_serve, args=(contender, theirs), daemon=True))
            processes[-1].start()
            theirs.close()
            results[name] = pipes[name].recv()
        for _ in range(turns):
            for name, pipe in pipes.items():
                if isinstance(results[name], Result):
                    pipe.send("go")
                    results[name] = pipe.recv()
    finally:
        for process in processes:
            process.kill()
    return results


def print_table(title: str, results: dict[str, Result | str], ours: str = "qat") -> None:
    print(f"\n{title}\n")
    print(f"| | ms per step | {ours} is faster by | first step, s | peak MB | added by training |")
    print("|---|---|---|---|---|---|")
    reference = results.get(ours)
    for name, result in results.items():
        if isinstance(result, str):
            print(f"| {name} | {result} | | | | |")
            continue
        ratio = f"{result.median / reference.median:.2f}x" if isinstance(reference, Result) else ""
        print(
            f"| {name} | {1000 * result.median:.1f} | {ratio} | {result.first_step:.1f} "
            f"| {result.peak_mb:.0f} | {result.peak_mb - result.loaded_mb:.0f} |",
            flush=True,
        )
