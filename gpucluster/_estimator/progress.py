"""Iterating until convergence, and reporting a fit's tasks to scikit-learn's callbacks."""

from collections.abc import Callable
from typing import Any, Protocol

from tqdm import tqdm

# scikit-learn takes time quadratic in a task's subtasks, so a long run groups its steps.
_MAX_SUBTASKS = 2000


class IterationState(Protocol):
    @property
    def has_converged(self) -> bool: ...


def iterate_steps[State: IterationState](
    step: Callable[[State], State], state: State, max_iter: int
) -> State:
    """Apply `step` until the state has converged, at most `max_iter` times."""
    for _ in range(max_iter):
        if (state := step(state)).has_converged:
            break
    return state


class FitTasks:
    """The task tree of a fit: a root, a task for each run, and one for each of its iterations."""

    def __init__(
        self,
        estimator: Any,
        data: dict[str, Any],
        n_runs: int,
        get_attributes: Callable[[], dict[str, Any]],
    ) -> None:
        """`data` is the `X` and `y` for callbacks. `get_attributes` gives the state so far."""
        self._estimator = estimator
        self._arguments = {"estimator": estimator, **data}
        self._get_attributes = get_attributes
        self._root = estimator._init_callback_context(max_subtasks=n_runs)
        self._root.call_on_fit_task_begin(**self._arguments)

    def iterate[State: IterationState](
        self,
        step: Callable[[State], State],
        state: State,
        max_iter: int,
        describe: Callable[[State], dict[str, Any]],
    ) -> State:
        """`iterate_steps` as one run, which a callback can stop.

        `describe` returns the attributes with which the estimator would predict from a state.
        """
        stride = -(-max_iter // _MAX_SUBTASKS) or 1
        starts = range(0, max_iter, stride)
        run = self._root.subcontext("run", max_subtasks=len(starts))
        run.call_on_fit_task_begin(**self._arguments)
        name = type(self._estimator).__name__
        bar = tqdm(desc=name, total=max_iter) if self._estimator.verbose else None

        def get_attributes() -> dict[str, Any]:
            return self._get_attributes() | describe(state)

        for start in starts:
            task = run.subcontext("iteration").call_on_fit_task_begin(**self._arguments)
            state = iterate_steps(step, state, min(stride, max_iter - start))
            if bar is not None:
                bar.update(min(stride, max_iter - start))
            if (
                task.call_on_fit_task_end(
                    **self._arguments, reconstruction_attributes=get_attributes
                )
                or state.has_converged
            ):
                break
        if bar is not None:
            bar.total = bar.n  # converging early completes the run
            bar.close()
        run.call_on_fit_task_end(**self._arguments, reconstruction_attributes=get_attributes)
        return state

    def end(self) -> None:
        self._root.call_on_fit_task_end(**self._arguments, reconstruction_attributes={})
