# Save as .github/workflows/shardlens.yml. docs/ci.md explains it.
name: shardlens

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read
  # Only for the SARIF upload.
  actions: read
  security-events: write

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
      # Each is a step of its own, since it exits with 2 where a script did not run to its end.
      - name: Write the report
        if: ${{ !cancelled() }}
        run: shardlens report -o shardlens.html
      - name: Write the SARIF log
        if: ${{ !cancelled() }}
        run: shardlens check --baseline shardlens-baseline.json --format sarif --fail-on never > shardlens.sarif
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: shardlens-report
          path: shardlens.html
      - uses: github/codeql-action/upload-sarif@v4
        if: ${{ !cancelled() }}
        with:
          sarif_file: shardlens.sarif
