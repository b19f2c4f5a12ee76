# Save as .github/workflows/shardlens.yml. docs/ci.md explains it.
name: shardlens

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read
  security-events: write # Only for the SARIF upload.

jobs:
  check:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip

      - name: Install the project, with its torch
        run: pip install -r requirements.txt

      # The repository variable SHARDLENS holds the address of a wheel from `./dev package`.
      - name: Install shardlens
        env:
          SHARDLENS: ${{ vars.SHARDLENS }}
        run: pip install "$SHARDLENS"

      - name: Check
        run: shardlens check --baseline shardlens-baseline.json --format github

      # These take their runs from the cache that the check has filled.
      - name: Write the report and the SARIF log
        if: ${{ !cancelled() }}
        run: |
          shardlens report -o shardlens.html
          shardlens check --baseline shardlens-baseline.json --format sarif --fail-on never > shardlens.sarif
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: shardlens-report
          path: shardlens.html
      - uses: github/codeql-action/upload-sarif@v4
        if: ${{ !cancelled() }}
        with:
          sarif_file: shardlens.sarif
