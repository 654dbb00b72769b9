"""Distinguishes exceptions raised by the user's env from those raised by Bellmax's file operations."""

import traceback

ORIGIN_ATTRIBUTE = "_is_from_env"  # replaces the traceback, which is not sent to another process
_ENV_METHODS = "step", "reset", "render", "close"


def is_from_env(error: BaseException) -> bool:
    """Return whether `error` was raised while an env was imported, constructed or called."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("bellmax.envs.", "gymnasium.")):
            return True
        classes = type(frame.f_locals.get("self")).__mro__ if frame.f_code.co_name in _ENV_METHODS else ()
        if any(cls.__module__.startswith("gymnasium.") for cls in classes):
            return True
    return getattr(error, ORIGIN_ATTRIBUTE, False)
