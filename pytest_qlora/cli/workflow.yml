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
    # With [target] gpu, use a runner that has a GPU: a CPU never stands in for one.
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip

      - name: Install pytest-qlora and the training stack
        run: python -m pip install -r requirements.txt

      - name: Restore the measurements, the candidate and the base
        id: cache
        uses: actions/cache/restore@v4
        with:
          path: |
            .qlora_cache
            qlora-out/candidates
            ~/.cache/huggingface/hub
          key: qlora-${{ runner.os }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: qlora-${{ runner.os }}-

      - name: Run the gate
        run: python -m pytest contracts/ --qlora-gate --junitxml=qlora-out/junit.xml
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}

      - name: Sign the receipt, if there is a key
        if: github.event_name != 'pull_request'
        run: if [ -n "$QLORA_SIGNING_KEY" ]; then qlora sign; fi
        env:
          QLORA_SIGNING_KEY: ${{ secrets.QLORA_SIGNING_KEY }}

      - name: Prune the cache
        if: ${{ !cancelled() && steps.cache.outcome == 'success' }}
        run: qlora cache prune --max-size "4 GiB"

      # Also after a REJECT, so that the next run measures only what has changed.
      - name: Save the cache
        if: ${{ always() && steps.cache.outcome == 'success' }}
        uses: actions/cache/save@v4
        with:
          path: |
            .qlora_cache
            qlora-out/candidates
            ~/.cache/huggingface/hub
          key: ${{ steps.cache.outputs.cache-primary-key }}

      - name: Upload the receipt, the report and the package
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: qlora-${{ github.run_attempt }}
          path: |
            qlora-out/receipt*.json
            qlora-out/report.html
            qlora-out/junit.xml
            qlora-out/packages
