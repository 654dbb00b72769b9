"""Standard move notation: `24/18 13/11`, `bar/22*`, `24/18*/13`, `6/off(2)`."""

import itertools
import re
from collections import Counter

import numpy as np

from bellmax.backgammon.board import BAR, CHECKERS, HOME, MOVER, OFF, OPPONENT
from bellmax.backgammon.moves import apply_play, list_legal_plays
from bellmax.errors import SettingError

_NAMES = {BAR: "bar", OFF: "off"}
_POINTS = {str(point): point for point in range(BAR + 1)} | {"bar": BAR, "b": BAR, "off": OFF, "o": OFF}
_ROUTE = re.compile(r"(?P<stops>\w+(?:[/-]\w+\*?)+)(?:\((?P<repeats>[1-4])\)(?P<hit>\*?))?")


def format_play(steps: np.ndarray) -> str:
    """Format `steps` as one route per checker. A route names an intermediate point only if it hits there."""
    hits = {target for _, target, hit in steps.tolist() if hit}
    routes: list[list[int]] = []
    for source, target, _ in steps.tolist():
        route = next((route for route in routes if route[-1] == source), None)
        if route is None:
            routes.append(route := [source])
        elif source not in hits:
            route.pop()
        route.append(target)
    tokens = []
    for stops, repeats in Counter(map(tuple, sorted(routes, reverse=True))).items():
        names = [_NAMES.get(point, str(point)) + "*" * (point in hits and point != stops[0]) for point in stops]
        tokens.append("/".join(names) + (f"({repeats})" if repeats > 1 else ""))
        hits -= set(stops[1:])
    return " ".join(tokens) or "no move"


def parse_play(text: str, board: np.ndarray, dice: tuple[int, int]) -> np.ndarray:
    """Return the steps of the legal play that `text` describes. The `*` that marks a hit is optional."""
    expected, stops = board[MOVER].astype(int), set()
    for route in _parse_routes(text, board):
        expected[route[0]] -= 1
        expected[route[-1]] += 1
        stops.update(route[1:])
    blots = {point for point in range(1, BAR) if board[OPPONENT, BAR - point] == 1}
    matches = []
    for steps in list_legal_plays(board, dice):
        hits = {target for _, target, hit in steps.tolist() if hit}
        if np.array_equal(apply_play(board, steps)[OPPONENT], expected) and hits >= stops & blots:
            if hits == stops & blots:
                return steps
            matches.append(steps)  # has an unstated hit on an intermediate point
    if len(matches) > 1:
        raise SettingError(f"{text} could mean {' or '.join(map(format_play, matches))}. Specify one.")
    if not matches:
        raise SettingError(f"{text} is not a legal play of {dice[0]}-{dice[1]}. {_describe_violation(board, expected)}")
    return matches[0]


def _parse_routes(text: str, board: np.ndarray) -> list[list[int]]:
    routes = []
    for token in re.sub(r"\s+\(", "(", text.lower()).replace(",", " ").split():
        match = _ROUTE.fullmatch(token)
        names = re.split("[/-]", match["stops"] + (match["hit"] or "")) if match else []
        if not match or any(name.rstrip("*") not in _POINTS for name in names):
            raise SettingError(f"Cannot read {token!r}. Write a play as 24/18 13/11, bar/22* or 6/off(2).")
        route = [_POINTS[name.rstrip("*")] for name in names]
        if any(source <= target for source, target in itertools.pairwise(route)):
            raise SettingError(f"{token} goes the wrong way: checkers move from the bar, down to 1 and off.")
        for name, point in zip(names[1:], route[1:], strict=True):
            if point != OFF and board[OPPONENT, BAR - point] > 1:
                raise SettingError(f"{token} is not legal: point {point} is blocked.")
            if name.endswith("*") and (point == OFF or board[OPPONENT, BAR - point] != 1):
                raise SettingError(f"{token} has a star, but there is no blot to hit on {name.rstrip('*')}.")
        routes += [route] * int(match["repeats"] or 1)
    return routes


def _describe_violation(board: np.ndarray, expected: np.ndarray) -> str:
    for point in range(BAR, OFF, -1):
        if expected[point] < 0:
            return f"You have {board[MOVER, point] or 'none'} on {'the bar' if point == BAR else f'point {point}'}."
    if expected[BAR] > 0 and (expected[:BAR] < board[MOVER, :BAR]).any():
        return "Checkers on the bar must enter first."
    if expected[OFF] > board[MOVER, OFF] and expected[: HOME + 1].sum() < CHECKERS:
        return "Every checker must be home before any is borne off."
    return "It must follow the dice, and use both if it can, or else the larger."
