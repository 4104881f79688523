"""Scoring rows in rounds, and stopping as soon as a limit is decided.

Every round is one more chance of a wrong verdict, so the rounds share the 5% error of a single look. The chance that
any of them errs is at most the sum of their shares, however they depend on each other.
"""

_FIRST_ROWS = 64
_GROWTH = 2.5
_ERROR = 0.05
_EARLY_SHARE = 0.25
"""Of the error, for all rounds but the last. A clear case needs little of it, and a close one goes to the end."""


def round_ends(rows: int) -> list[int]:
    """How many rows have been scored after each round. The last round adds at least half as many as came before."""
    ends, end = [], _FIRST_ROWS
    while 1.5 * end <= rows:
        ends.append(end)
        end = int(end * _GROWTH)
    return [*ends, rows]


def round_error(number: int, rounds: int) -> float:
    """The two-sided error of the interval after this round, counted from 1."""
    if not 1 <= number <= rounds:
        raise ValueError(f"there is no round {number} of {rounds}")
    if rounds == 1:
        return _ERROR
    return _ERROR * (1 - _EARLY_SHARE if number == rounds else _EARLY_SHARE / (rounds - 1))
