"""A verdict as one line, so that a table can state it."""

STEP = 1e-6
"""Just past a limit."""


def said(verdict):
    """Its violations, its doubt after "?" and its warnings after "~", each by the second part of its code."""
    found = [("", verdict.violations), ("?", filter(None, [verdict.doubt])), ("~", verdict.warnings)]
    return " ".join(mark + each.code.partition(".")[2] for mark, some in found for each in some)
