# The checks of `make lint`, run from .venv so that they use the pinned versions. `make hooks` installs them.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(pytest_qlora|training)/.*\.py$
        pass_filenames: false
      - id: lint-imports
        name: import-linter
        entry: .venv/bin/lint-imports
        language: system
        files: ^(pytest_qlora/.*\.py|pyproject\.toml)$
        pass_filenames: false
