"""`bellmax eval`."""

from bellmax.cli.options import EnvArguments, Episodes, EpisodeSeed, EvalEnv, EvalRun, MaxEpisodeSteps
from bellmax.cli.termination import handle_sigterm


@handle_sigterm()
def evaluate(
    run: EvalRun,
    episodes: Episodes = 30,
    seed: EpisodeSeed = 0,
    env: EvalEnv = None,
    max_episode_steps: MaxEpisodeSteps = None,
    env_arguments: EnvArguments = None,
) -> None:
    """Evaluate a trained agent's greedy policy."""
    from bellmax.cli.saved_models import load_model, report_truncated_episodes, resolve_eval_env
    from bellmax.inference.evaluation import evaluate_policy

    model, _ = load_model(run)
    name, kwargs = resolve_eval_env(run, env, env_arguments)
    result = evaluate_policy(
        model, name, episodes, warn=False, seed=seed, max_episode_steps=max_episode_steps, env_kwargs=kwargs
    )
    mean, std = result
    print(f"{name}: mean return {mean:.6g} +/- {std:.4g} over {episodes} episodes")
    mean_length = sum(result.lengths) / episodes
    print(f"worst {min(result.returns):.6g}, best {max(result.returns):.6g}, mean length {mean_length:.1f}")
    if result.human_normalized is not None:
        print(f"human-normalized score {result.human_normalized:.1%}")
    if result.protocol is not None:
        print(f"protocol: greedy policy, {result.protocol}")
    report_truncated_episodes(result)
