# Copy this to .github/workflows/ of the repository that holds your results/ folder.
# requirements.txt pins tilefit, torch, Triton and NVRTC, so that an upgrade is a change that these jobs check.
name: kernels

on:
  pull_request:
  push:
    branches: [main]
  schedule:
    - cron: "17 3 * * *"  # a driver can change with no commit

permissions:
  contents: read

jobs:
  static:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with: {fetch-depth: 0}
      - uses: actions/setup-python@v6
        with: {python-version: "3.12", cache: pip}
      - run: pip install -r requirements.txt
      - uses: actions/cache@v5
        with:
          path: ~/.cache/tilefit/kernels
          key: tilefit-${{ hashFiles('requirements.txt', 'results/**') }}
          restore-keys: tilefit-
      - name: Each row compiles to the code that was measured
        run: tilefit check --static --results results --markdown "$GITHUB_STEP_SUMMARY"
      - name: No row got slower or went
        if: github.event_name == 'pull_request'
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
        run: |
          git worktree add --detach "$RUNNER_TEMP/base" "$BASE"
          mkdir -p "$RUNNER_TEMP/base/results"
          tilefit diff "$RUNNER_TEMP/base/results" results

  measured:
    needs: static
    # A pull request brings its own copy of this file, so no line here can keep a fork off your cards. The runner group
    # does: limit it to this workflow on main. Without that setting, use self-hosted runners in private repositories only.
    if: github.event_name != 'pull_request'
    strategy:
      fail-fast: false
      matrix:
        gpu: [h100-sxm]  # your runners' labels: one for each folder of results/
    runs-on:  # one runner for each card, so that no other job disturbs the times
      group: tilefit
      labels: ${{ matrix.gpu }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with: {python-version: "3.12"}
      - name: Install apart from whatever else the host runs
        run: |
          python -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install -r requirements.txt
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - name: Each row is right, and as fast as it was
        run: tilefit check --results results --junit junit.xml --markdown "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: junit-${{ matrix.gpu }}
          path: junit.xml
