name: pytest-qlora gate
description: Run a QLoRA fine-tune's contracts, fail unless the decision is PROMOTE, and keep the measurements between runs.

inputs:
  project:
    description: The folder that holds qlora.toml.
    default: "."
  contracts:
    description: The contracts, relative to the project.
    default: contracts
  adapter:
    description: Judge the adapter in this folder, relative to the project, instead of the recipe's.
    default: ""
  requirements:
    description: A requirements file to install too, relative to the project.
    default: ""
  signing-key:
    description: The text of a private key from `qlora keygen`. A PROMOTE is then signed, except on a pull request. A signature alone does not mean PROMOTE.
    default: ""
  name:
    description: Names the cache and the artifact. Give each use in one workflow its own.
    default: qlora

outputs:
  decision:
    description: PROMOTE, HOLD or REJECT. Empty if the run left no receipt.
    value: ${{ steps.receipt.outputs.decision }}
  receipt:
    description: The receipt's path.
    value: ${{ inputs.project }}/qlora-out/receipt.json

runs:
  using: composite
  steps:
    - name: Install pytest-qlora and the training stack
      shell: bash
      working-directory: ${{ inputs.project }}
      env:
        REQUIREMENTS: ${{ inputs.requirements }}
      run: |
        python -P -m pip install "$GITHUB_ACTION_PATH" ${REQUIREMENTS:+-r "$REQUIREMENTS"}

    # The cache and upload actions refuse "." and ".." inside a path.
    - name: Find the project
      id: project
      shell: bash
      working-directory: ${{ inputs.project }}
      run: echo "path=$PWD" >> "$GITHUB_OUTPUT"

    # Not the base: a repository's caches share 10 GB, which one base can exceed.
    - name: Restore the measurements and the candidate
      id: cache
      uses: actions/cache/restore@v5
      with:
        path: |
          ${{ steps.project.outputs.path }}/.qlora_cache
          ${{ steps.project.outputs.path }}/qlora-out/candidates
        key: ${{ inputs.name }}-${{ runner.os }}-${{ github.run_id }}-${{ github.run_attempt }}
        restore-keys: ${{ inputs.name }}-${{ runner.os }}-

    - name: Run the gate
      shell: bash
      working-directory: ${{ inputs.project }}
      env:
        CONTRACTS: ${{ inputs.contracts }}
        ADAPTER: ${{ inputs.adapter }}
      run: |
        python -m pytest "$CONTRACTS" --qlora-gate --junitxml=qlora-out/junit.xml ${ADAPTER:+"--qlora-adapter=$ADAPTER"}

    # Only after PROMOTE, and never for a pull request. -E and -P keep the project's modules off Python's path.
    - name: Sign the receipt, if there is a key
      if: github.event_name != 'pull_request' && github.event_name != 'pull_request_target'
      shell: bash
      working-directory: ${{ inputs.project }}
      env:
        QLORA_SIGNING_KEY: ${{ inputs.signing-key }}
      run: if [ -n "$QLORA_SIGNING_KEY" ]; then python -E -P -m pytest_qlora.cli sign; fi

    - name: Verify the receipt, and prune the cache
      id: receipt
      if: ${{ !cancelled() && steps.cache.outcome == 'success' }}
      shell: bash
      working-directory: ${{ inputs.project }}
      run: |
        if [ -f qlora-out/receipt.json ]; then
          python -E -P -m pytest_qlora.cli verify --json |
            python -I -c 'import json, sys; print("decision=" + json.load(sys.stdin)["decision"])' >> "$GITHUB_OUTPUT"
        fi
        python -E -P -m pytest_qlora.cli cache prune --max-size "4 GiB"

    # Also after a REJECT, so that the next run measures only what has changed.
    - name: Save the cache
      if: ${{ always() && steps.cache.outcome == 'success' }}
      uses: actions/cache/save@v5
      with:
        path: |
          ${{ steps.project.outputs.path }}/.qlora_cache
          ${{ steps.project.outputs.path }}/qlora-out/candidates
        key: ${{ steps.cache.outputs.cache-primary-key }}

    - name: Upload the receipt, the report and the package
      if: ${{ !cancelled() && steps.cache.outcome == 'success' }}
      uses: actions/upload-artifact@v6
      with:
        name: ${{ inputs.name }}-${{ github.run_attempt }}
        path: |
          ${{ steps.project.outputs.path }}/qlora-out/receipt*.json
          ${{ steps.project.outputs.path }}/qlora-out/report.html
          ${{ steps.project.outputs.path }}/qlora-out/junit.xml
          ${{ steps.project.outputs.path }}/qlora-out/packages
