"""Scoring rows in rounds, and stopping as soon as a limit is decided.

Every round is another chance of a wrong verdict, so the rounds share the 5% error rate of a single test. The chance
that any round errs is at most the sum of their shares, however the rounds depend on each other.
"""

_FIRST_ROWS = 64
_GROWTH = 2.5
_ERROR = 0.05
_EARLY_SHARE = 0.25
"""The share of the error rate for all rounds but the last. Clear cases need little, and close ones reach the last."""


def round_ends(rows: int) -> list[int]:
    """List the total rows scored after each round. The last round adds at least half as many rows as came before."""
    ends, end = [], _FIRST_ROWS
    while 1.5 * end <= rows:
        ends.append(end)
        end = int(end * _GROWTH)
    return [*ends, rows]


def round_error(number: int, rounds: int) -> float:
    """Return the two-sided error rate of the interval after round `number`, counted from 1."""
    if not 1 <= number <= rounds:
        raise ValueError(f"there is no round {number} of {rounds}")
    if rounds == 1:
        return _ERROR
    return _ERROR * (1 - _EARLY_SHARE if number == rounds else _EARLY_SHARE / (rounds - 1))
