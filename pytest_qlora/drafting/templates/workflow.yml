name: qlora

on:
  pull_request:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: qlora-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gate:
    # If the recipe sets [target] gpu, use a runner that has a GPU. The gate does not accept a CPU in its place.
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
          cache: pip

      - name: Install pytest-qlora and the training stack
        run: python -P -m pip install -r requirements.txt

      # The base is not cached, because a repository's caches share 10 GB and one base can exceed that.
      - name: Restore the measurements and the candidate
        id: cache
        uses: actions/cache/restore@v5
        with:
          path: |
            .qlora_cache
            qlora-out/candidates
          key: qlora-${{ runner.os }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: qlora-${{ runner.os }}-

      - name: Run the gate
        run: python -m pytest contracts/ --qlora-gate --junitxml=qlora-out/junit.xml
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}

      # This step runs only after PROMOTE, and never for a pull request.
      # -E and -P keep the project's modules off Python's path.
      - name: Sign the receipt, if there is a key
        if: github.event_name != 'pull_request' && github.event_name != 'pull_request_target'
        run: if [ -n "$QLORA_SIGNING_KEY" ]; then python -E -P -m pytest_qlora.cli sign; fi
        env:
          QLORA_SIGNING_KEY: ${{ secrets.QLORA_SIGNING_KEY }}

      - name: Prune the cache
        if: ${{ !cancelled() && steps.cache.outcome == 'success' }}
        run: qlora cache prune --max-size "4 GiB"

      # The cache is saved after a REJECT too, so that the next run measures only what has changed.
      - name: Save the cache
        if: ${{ always() && steps.cache.outcome == 'success' }}
        uses: actions/cache/save@v5
        with:
          path: |
            .qlora_cache
            qlora-out/candidates
          key: ${{ steps.cache.outputs.cache-primary-key }}

      - name: Upload the receipt, the report and the package
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: qlora-${{ github.run_attempt }}
          path: |
            qlora-out/receipt*.json
            qlora-out/report.html
            qlora-out/junit.xml
            qlora-out/packages
