"""`bellmax watch`."""

import os
import signal
from pathlib import Path
from typing import Annotated

from bellmax.cli.options import EnvArguments, Episodes, EpisodeSeed, EvalEnv, EvalRun, MaxEpisodeSteps, make_path_option
from bellmax.cli.termination import handle_sigterm


def watch(
    run: EvalRun,
    out: Annotated[Path | None, make_path_option("FILE", "A .gif or .mp4 to write. [default: a window]")] = None,
    episodes: Episodes = 1,
    seed: EpisodeSeed = 0,
    env: EvalEnv = None,
    max_episode_steps: MaxEpisodeSteps = None,
    env_arguments: EnvArguments = None,
) -> None:
    """Render a trained agent's episodes, with its Q-values."""
    from bellmax.cli.saved_models import load_model, report_truncated_episodes, resolve_eval_env
    from bellmax.visualization import playback

    model, _ = load_model(run)
    env_name, kwargs = resolve_eval_env(run, env, env_arguments)
    if out:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # otherwise a pygame env requires a display
    # pygame would intercept SIGTERM. Handling it as Ctrl-C also removes an incomplete video.
    with handle_sigterm(signal.default_int_handler):
        result = playback.watch(
            model, env_name, out, episodes, seed=seed, max_episode_steps=max_episode_steps, env_kwargs=kwargs
        )
    if result is None:
        return
    for number, (score, length) in enumerate(zip(result.returns, result.lengths, strict=True), 1):
        print(f"Episode {number}: return {score:.6g} in {length:,} steps")
    report_truncated_episodes(result)
    if out:
        print(f"Wrote {out}")
