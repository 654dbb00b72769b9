"""The callback protocol of Stable-Baselines3, extended with a call interval (`every`)."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from bellmax.loggers.logger import Logger
from bellmax.validation import MAX_COUNT, make_setting_error, validate_steps


class BaseCallback:
    """Base class of training callbacks. Override `_on_step`, and return False from it to stop training.

    The other hooks are `_init_callback`, `_on_training_start`, `_on_rollout_start`, `_on_rollout_end` and
    `_on_training_end`. Training runs in compiled code between two calls of `_on_step`, so a large `every` is faster.

    Args:
        verbose: Verbosity level; 0 prints nothing.
        every: Vector steps (one transition per env) between calls of `_on_step`. None keeps the class attribute, 1.

    Attributes:
        model: The agent that is being trained.
        n_calls: Vector steps since the callback was created, or events if it has a `parent`.
        num_timesteps: The agent's transition count, summed over all envs.
        parent: The `EventCallback` that triggers this callback, or None.
        locals: `self` (the agent), the arguments of `learn` except `callback`, and the last vector step's `actions`,
            `new_obs`, `rewards`, `dones` and `infos`, each with leading dimension `n_envs`.
        globals: An empty dict, for compatibility with Stable-Baselines3.
    """

    every = 1
    verbose = 0
    n_calls = 0
    num_timesteps = 0
    model: Any = None
    parent: Any = None

    def __init__(self, verbose: int = 0, *, every: int | None = None) -> None:
        self.verbose = verbose
        if every is not None:
            self.every = validate_steps("every", every)
        self.locals: dict[str, Any] = {}
        self.globals: dict[str, Any] = {}

    @property
    def training_env(self) -> Any:
        """The agent's training envs, as a `VecEnv`."""
        return self.model.get_env()

    @property
    def logger(self) -> Logger:
        """The agent's logger, unless another has been assigned to this attribute."""
        return vars(self).get("logger") or self.model.logger

    @logger.setter
    def logger(self, logger: Any) -> None:
        vars(self)["logger"] = logger

    def init_callback(self, model: Any) -> None:
        """Attach this callback to the agent `model`, and call `_init_callback`."""
        self.model, self.num_timesteps = model, model.num_timesteps
        self._init_callback()

    def on_step(self) -> bool:
        """Count one event from `parent`, and call `_on_step` if it is due. Return whether training continues."""
        self.n_calls, self.num_timesteps = self.n_calls + 1, self.model.num_timesteps
        return not (self._is_due() and is_stop_request(self._on_step()))

    def update_locals(self, locals_: dict[str, Any]) -> None:
        """Add `locals_` to `locals`, which the callbacks of one `learn` call share. Called before `on_step`."""
        self.locals.update(locals_)

    def on_training_start(self, locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        self.locals, self.globals = locals_, globals_
        self._on_training_start()

    def on_training_end(self) -> None:
        self._on_training_end()

    def on_rollout_start(self) -> None:
        self._on_rollout_start()

    def on_rollout_end(self) -> None:
        self._on_rollout_end()

    def _is_due(self) -> bool:
        """Return whether the current event from `parent` triggers `_on_step`."""
        return self.n_calls % self.every == 0

    def get_steps_until_due(self) -> int:
        """Return the number of vector steps until the next call of `_on_step`."""
        return self.every - self.n_calls % self.every

    def _init_callback(self) -> None:
        """Called at the start of each `learn`, once `model` is set."""

    def _on_training_start(self) -> None:
        """Called after `_init_callback`, before the first step."""

    def _on_rollout_start(self) -> None:
        """Called before each period of `train_freq` steps or episodes."""

    def _on_step(self) -> bool | None:
        """Called every `every` vector steps. Return False to stop training; True or None continues."""
        return True

    def _on_rollout_end(self) -> None:
        """Called after each period of `train_freq` steps or episodes."""

    def _on_training_end(self) -> None:
        """Called when `learn` returns or raises."""


class AdaptiveCallback(BaseCallback):
    """A callback that adapts `every` to a wall-clock interval, independent of the env's speed."""

    _last_time = 0.0

    def _adjust_interval(self, seconds: float, max_steps: int = MAX_COUNT) -> None:
        """Double `every`, up to `max_steps`, if the previous call was under `seconds` ago. Otherwise halve it."""
        now = time.perf_counter()
        self.every = min(self.every * 2, max_steps) if now - self._last_time < seconds else -(-self.every // 2)
        self._last_time, self.n_calls = now, 0


class CallbackList(BaseCallback):
    """Combines several callbacks into one. `learn` also accepts a plain list.

    Args:
        callbacks: Callbacks, functions of `(locals, globals)`, or nested lists of them, in call order.
    """

    def __init__(self, callbacks: Sequence["Callbacks"]) -> None:
        super().__init__()
        self.callbacks = [callback for callback in iter_callbacks(callbacks) if type(callback) is not CallbackList]

    def get_steps_until_due(self) -> int:
        return MAX_COUNT if type(self) is CallbackList else super().get_steps_until_due()  # a subclass may have hooks


class _FunctionCallback(BaseCallback):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function

    def _on_step(self) -> bool | None:
        return self._function(self.locals, self.globals)


Callbacks = BaseCallback | Callable[[dict[str, Any], dict[str, Any]], Any] | Sequence["Callbacks"] | None


def iter_callbacks(callbacks: Callbacks) -> Iterator[BaseCallback]:
    """Flatten `callbacks`, wrapping each function in a `BaseCallback`."""
    if isinstance(callbacks, CallbackList):
        yield callbacks
        yield from callbacks.callbacks
    elif isinstance(callbacks, BaseCallback):
        yield callbacks
    elif isinstance(callbacks, list | tuple):
        for callback in callbacks:
            yield from iter_callbacks(callback)
    elif callable(callbacks) and not isinstance(callbacks, type):
        yield _FunctionCallback(callbacks)
    elif callbacks is not None:
        expected = "a function of (locals, globals), an instance of bellmax.BaseCallback, or a list of them"
        raise make_setting_error("callback", expected, callbacks)


def is_stop_request(result: Any) -> bool:
    """Return whether `result`, the return value of `_on_step`, stops training. None does not."""
    return result is not None and not result


@contextmanager
def start_callbacks(callbacks: Sequence[BaseCallback], model: Any, shared_locals: dict[str, Any]) -> Iterator[None]:
    """Set `model.is_training` and call the start hooks. On exit, call each started end hook, even if one raises."""
    started: list[BaseCallback] = []
    try:
        model.is_training = True
        for callback in callbacks:
            callback.locals, callback.globals = shared_locals, {}
            callback.init_callback(model)
            callback.on_training_start(shared_locals, callback.globals)
            started.append(callback)
        yield
    finally:
        model.is_training = False
        with ExitStack() as stack:
            for callback in reversed(started):
                stack.callback(callback.on_training_end)


def run_until_due(callbacks: Sequence[BaseCallback], model: Any, run_steps: Callable[[int], int]) -> bool:
    """Train until a callback is due, call each due callback, and return whether one requested a stop.

    `run_steps(max_steps)` runs at most `max_steps` vector steps and returns the number that it ran.
    """
    due_steps = [callback.get_steps_until_due() for callback in callbacks]
    step_count, should_stop = run_steps(min(due_steps, default=MAX_COUNT)), False
    num_timesteps = model.num_timesteps
    for callback, due_step in zip(callbacks, due_steps, strict=True):
        callback.n_calls += step_count
        callback.num_timesteps = num_timesteps
        if step_count == due_step:
            should_stop |= is_stop_request(_call_step_hook(callback))
    return should_stop


def _call_step_hook(callback: BaseCallback) -> bool | None:
    """Call `_on_step`, through the public methods if a subclass overrides them."""
    if type(callback).update_locals is not BaseCallback.update_locals:
        callback.update_locals(callback.locals)
    if type(callback).on_step is BaseCallback.on_step:
        return callback._on_step()
    call_count, callback.n_calls = callback.n_calls, callback.n_calls - 1  # `on_step` counts the call itself
    try:
        return callback.on_step()
    finally:
        callback.n_calls = call_count  # also if the override does not call the base method
