# /// script
# requires-python = ">=3.11,<3.14"
# dependencies = ["gnubg-nn==1.1.0a11"]
# ///
"""Serves gnubg-nn, which has no build for Python 3.14, to backgammon.py.

Each input line is the JSON list [function name, *arguments], and each output line is the result as JSON.
"""

import json
import sys

import gnubg_nn

FUNCTIONS = {
    "get_position_id": gnubg_nn.position_id,
    "list_results": lambda *turn: [gnubg_nn.board_from_position_key(key) for key in gnubg_nn.moves(*turn)],
    "select_pubeval_move": gnubg_nn.pub_best_move,
    "select_gnubg_move": lambda *turn: gnubg_nn.best_move(*turn, n=0),
}

if __name__ == "__main__":
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(FUNCTIONS[name](*arguments)), flush=True)
