import re
from pathlib import Path

import pytest

from bellmax.agents.agent import Agent
from bellmax.algorithms.registry import ALGORITHMS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{index}")
    for page in PAGES
    if page.name != "extending.md"  # tests/extensions runs its examples
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
]


@pytest.mark.unoptimized
@pytest.mark.parametrize("code", EXAMPLES)
@pytest.mark.slow
def test_examples_run_on_a_small_budget(code, tmp_path, monkeypatch):
    learn, trained_models = Agent.learn, []
    # Evaluation intervals, rollouts and fitted iterations need the larger budget.
    max_steps = 2100 if re.search("Callback|checkpoint_dir|PQN|NFQ", code) else 200

    def learn_with_step_limit(self, total_timesteps, *args, **kwargs):
        trained_models.append(self)
        return learn(self, min(total_timesteps, max_steps), *args, **kwargs)

    monkeypatch.setattr(Agent, "learn", learn_with_step_limit)
    monkeypatch.chdir(tmp_path)
    exec(code, {"__name__": __name__})
    assert [model.num_updates > 0 for model in trained_models] == [True] * code.count(".learn(")


def test_every_setting_is_documented():
    page = (ROOT / "docs/settings.md").read_text("utf-8")
    assert [
        name for agent in ALGORITHMS.values() for name in agent.defaults.list_names() if f"`{name}`" not in page
    ] == []


def test_every_equation_is_documented():
    documented = set(re.findall(r"`([a-z_]+)\.([a-z_]+)`", (ROOT / "docs/equations.md").read_text("utf-8")))
    files = [file for file in ROOT.glob("src/bellmax/equations/*.py") if file.stem != "ranks"]
    assert documented - {("bellmax", "equations")} == {
        (file.stem, name) for file in files for name in re.findall(r"^def ([a-z]\w+)", file.read_text("utf-8"), re.M)
    }


def test_relative_links_resolve():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))]
    assert [link for page, link in links if not (page.parent / link).exists()] == []
