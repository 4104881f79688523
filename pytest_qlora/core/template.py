"""The example project, which the wheel carries."""

from pathlib import Path


def template_folder() -> Path:
    """The copy inside an installed wheel, or the checkout that an editable install points to."""
    package = Path(__file__).parents[1]
    return package / "template" if (package / "template").is_dir() else package.parent
