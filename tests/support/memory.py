import contextlib
import tracemalloc


@contextlib.contextmanager
def trace_memory():
    """Trace host allocations. Yield a function that returns the peak so far, in bytes."""
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
