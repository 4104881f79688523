"""The GitHub workflow that `qlora init` writes."""

from pathlib import Path

WORKFLOW_PATH = Path(".github/workflows/qlora.yml")


def workflow_text() -> str:
    """For a project whose qlora.toml and requirements.txt lie at the root of its repository."""
    return Path(__file__).with_name("workflow.yml").read_text("utf-8")
