"""The examples in the manual of RL and generation, with a tiny model in place of the real one."""

import re

import pytest

from anyshard.cli.main import main
from tests.support.alignment import save_chat_model
from tests.support.runs import read_records
from tests.test_docs import ROOT, blocks, commands

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def as_a_reader(tmp_path, monkeypatch):
    save_chat_model(tmp_path / MODEL, max_position_embeddings=512)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for page in ("rewards.md", "environments.md"):
        for code in blocks(ROOT / "docs" / page, "python"):
            if named := re.match(r"# (\w+\.py)\n", code):
                (tmp_path / named[1]).write_text(code)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("page", "key"),
    [("rewards.md", "reward/style/short"), ("environments.md", "observation_length"), ("rollouts.md", "lag")],
)
def test_the_first_command_of_a_page_runs_and_shows_its_subject(page, key, tmp_path):
    assert main([*commands(ROOT / "docs" / page)[0], "--metrics-file", "metrics"]) == 0
    assert [record[key] for record in read_records(tmp_path / "metrics") if "loss" in record][-1] != 0


def test_a_session_answers_a_request_that_joins_it(capsys):
    (code,) = (code for code in blocks(ROOT / "docs/generation.md", "python") if "session" in code)
    exec(code, {})
    assert re.fullmatch(r"0 .*\n1 .*", capsys.readouterr().out, re.DOTALL)
