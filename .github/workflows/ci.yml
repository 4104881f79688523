name: ci

on:
  pull_request:
  push:
    branches: [main]
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    strategy:
      fail-fast: false
      matrix:
        # Each change is tested on the pinned libraries. Once a week, and on request, two more jobs run:
        # one on the newest libraries that pyproject.toml allows, and one that measures coverage.
        job: ${{ fromJSON(contains(fromJSON('["schedule", "workflow_dispatch"]'), github.event_name) && '["pinned", "newest", "coverage"]' || '["pinned"]') }}
    name: ${{ matrix.job }}
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"

      # `make servers` installs llama.cpp and Ollama with it.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none

      - name: Make room for torch's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet

      - if: matrix.job == 'newest'
        run: make newest

      - if: matrix.job != 'coverage'
        run: .ci/run

      - if: matrix.job == 'coverage'
        run: |
          make servers coverage
          .venv/bin/coverage report --format=markdown >> "$GITHUB_STEP_SUMMARY"

      - if: matrix.job == 'coverage'
        uses: actions/upload-artifact@v6
        with:
          name: coverage
          path: htmlcov
