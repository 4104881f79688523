"""Reading a verdict in a test."""

STEP = 1e-6
"""Just past a limit."""


def said(verdict):
    """Its violations, its doubt after "?" and its warnings after "~", each by the second part of its code."""
    found = [("", verdict.violations), ("?", filter(None, [verdict.doubt])), ("~", verdict.warnings)]
    return " ".join(mark + each.code.partition(".")[2] for mark, some in found for each in some)


def codes(verdict):
    return {violation.code for violation in verdict.violations}


def warned(verdict):
    return {warning.code for warning in verdict.warnings}


def codes_or_doubt(verdict):
    return [found.code for found in (*verdict.violations, *filter(None, [verdict.doubt]))]


def violated_and_warned(verdict):
    return [found.code for found in verdict.violations], [found.code for found in verdict.warnings]
