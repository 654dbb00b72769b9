"""The settings file and the summaries of `bellmax backgammon`."""

import tomllib
from pathlib import Path

import numpy as np

from bellmax import load
from bellmax.backgammon.results import MatchResult


def test_resume_writes_its_game_count_back_and_applies_edits(bellmax):
    file, resume = Path("run/settings.toml"), ["backgammon", "train", "--resume", "--out", "run"]
    bellmax("backgammon", "train", "--games", 2, "--set", "hidden_units=4", "--out", "run")
    bellmax(*resume, "--games", 4)
    text = file.read_text()
    assert tomllib.loads(text)["games"] == 4
    file.write_text(text.replace("hidden_units = 4", "hidden_units = 5"))
    assert "settings.toml: hidden_units cannot change" in bellmax(*resume, status=2)
    file.write_text(text.replace("games = 4", "games = 6").replace("td_lambda = 0.7", "td_lambda = 0.5"))
    bellmax(*resume)
    assert (load("run").num_timesteps, load("run").td_lambda) == (6, 0.5)


def test_a_match_of_one_game_shows_no_standard_error():
    assert str(MatchResult(np.array([2]))) == "100.0% wins, +2.000 points in 1 game"
    assert str(MatchResult(np.array([2, -1]))) == "50.0% wins, +0.500 +/- 1.500 points a game over 2 games"
