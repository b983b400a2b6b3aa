"""The commands of the GitHub Actions example, as its runners would give them."""

import shlex
import shutil
from pathlib import Path

import yaml

WORKFLOW = Path(__file__).parents[2] / "examples/ci/github-actions.yml"


def test_each_command_passes_and_the_measured_one_can_fail(card, cli, tmp_path, monkeypatch):
    steps = [step for job in yaml.safe_load(WORKFLOW.read_text())["jobs"].values() for step in job["steps"]]
    script = "\n".join(step.get("run", "") for step in steps).replace("$", "")
    commands = [shlex.split(line)[1:] for line in script.splitlines() if line.startswith("tilefit ")]
    commands = [words + ["--space", card.space] * (words[0] == "check") for words in commands]
    monkeypatch.chdir(tmp_path)
    card.script({1: {"us": 10.0}})
    card.tune()
    shutil.copytree("results", "RUNNER_TEMP/base/results")

    assert [cli(*words).status for words in commands] == [0, 0, 0]
    card.script({1: {"us": 11.0}})
    assert [cli(*words).status for words in commands] == [0, 0, 1]
    assert "**slower**" in Path("GITHUB_STEP_SUMMARY").read_text() and "<failure" in Path("junit.xml").read_text()


def test_a_card_is_reached_only_through_a_runner_group_and_never_by_a_pull_request():
    [job] = (job for job in yaml.safe_load(WORKFLOW.read_text())["jobs"].values() if job["runs-on"] != "ubuntu-latest")
    assert job["runs-on"]["group"] and job["if"] == "github.event_name != 'pull_request'"
