"""The check on a clean load of the package."""

from pytest_qlora.core.checking import check
from pytest_qlora.core.text import count, excerpt, some_of, table_lines
from pytest_qlora.core.verdict import Verdict, Violation
from pytest_qlora.subjects.package.evidence import CleanLoad, Replayed

__all__ = ["loads_cleanly"]


@check
def loads_cleanly(package: CleanLoad) -> Verdict:
    """Check that a fresh interpreter finds the recorded files and base, uses every tensor and repeats the answers."""
    expected, found = package.expected_files, package.found_files
    differing = [row for row in package.replayed if row.judged.tokens != row.reloaded.tokens]
    changed = [row for row in differing if row.changed]
    verdict = Verdict(
        f"{count(len(expected), 'file')} and the base match their hashes; "
        f"{len(package.replayed) - len(differing)} of {len(package.replayed)} held-out answers repeat exactly",
        figures={"files": len(expected), "replayed": len(package.replayed), "differing": len(differing)},
    )

    def violate(code: str, message: str) -> None:
        verdict.violations.append(Violation(code=code, message=message))

    if wrong := sorted(name for name in expected.keys() | found.keys() if expected.get(name) != found.get(name)):
        violate("load.file_hash", f"{count(len(wrong), 'file')} changed, missing or added: {some_of(wrong)}")
    if package.found_base != package.expected_base:
        violate(
            "load.base_fingerprint",
            f"the base's weights are {package.found_base[:12]}, but it was judged on {package.expected_base[:12]}",
        )
    for problem in package.key_problems:
        violate("load.tensors", problem)
    if changed:
        violate("load.outputs", f"{len(changed)} of {len(package.replayed)} held-out answers changed on reload")
        verdict.details = [line for row in changed[:3] for line in _side_by_side(row)]
    elif differing:
        message = f"{count(len(differing), 'answer')} changed at a near tie, within this device's measured noise"
        verdict.warnings.append(Violation(code="load.within_noise", message=message))
    if not package.replayed or not expected:
        verdict.doubt = Violation(code="evidence.empty", message="no held-out answer was repeated; add a cohort")
    return verdict


def _side_by_side(row: Replayed) -> list[str]:
    replies = {"judged": row.judged, "reloaded": row.reloaded}
    table = table_lines((who, excerpt(reply.spoken or reply.reasoning)) for who, reply in replies.items())
    return [f"{row.cohort}, line {row.line}:", *(f"  {line}" for line in table)]
