"""A profiler of a few chosen functions. Unlike cProfile, it adds no overhead to any other call."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType


class PhaseProfiler:
    """Sums the time in each phase's functions, excluding the time in the other phases' functions that they call."""

    def __init__(self, phases: dict[str, list[Callable]], sample_after: str, clock: Callable[[], float]) -> None:
        self.phase_by_code = {
            inspect.unwrap(function).__code__: phase for phase, functions in phases.items() for function in functions
        }
        self.sample_after = sample_after
        self.clock = clock
        self.seconds = dict.fromkeys(phases, 0.0)
        self.samples: list[dict[str, float]] = []  # self.seconds and the clock, whenever `sample_after` returns
        self.stack: list[str] = []
        self.last_event_time = clock()

    def add_elapsed_time(self) -> None:
        now = self.clock()
        if self.stack:
            self.seconds[self.stack[-1]] += now - self.last_event_time
        self.last_event_time = now

    def handle_start(self, code: CodeType, offset: int) -> None:
        self.add_elapsed_time()
        self.stack.append(self.phase_by_code[code])

    def handle_return(self, code: CodeType, offset: int, value: object) -> None:
        self.add_elapsed_time()
        if self.stack.pop() == self.sample_after:
            self.samples.append(self.seconds | {"Total": self.last_event_time})

    @contextmanager
    def enable(self) -> Iterator[None]:
        tool = sys.monitoring.PROFILER_ID
        events = sys.monitoring.events
        sys.monitoring.use_tool_id(tool, __name__)
        try:
            sys.monitoring.register_callback(tool, events.PY_START, self.handle_start)
            sys.monitoring.register_callback(tool, events.PY_RETURN, self.handle_return)
            for code in self.phase_by_code:
                sys.monitoring.set_local_events(tool, code, events.PY_START | events.PY_RETURN)
            yield
        finally:
            sys.monitoring.free_tool_id(tool)
