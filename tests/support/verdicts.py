"""Short forms of a verdict, for tests to compare."""

STEP = 1e-6
"""A small amount that takes a value just past a limit."""


def said(verdict):
    """Join the verdict's codes, without their first part. A doubt is prefixed with "?" and a warning with "~"."""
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
