"""The manual's links lead somewhere, its flags exist, and its examples run."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import anyshard
from anyshard.cli.main import main
from tests.support.models import save_tiny_model
from tests.support.tokenizers import VOCAB_SIZE, write_tokenizer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("anyshard ")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_train_flags_exist(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
    for name, *words in commands(page):
        if name in ("train", "eval") and "--config" not in words:
            unknown = []
            anyshard.TrainConfig.from_argv([word for word in words if word != "--json"], unknown=unknown)
            assert not [word for word in unknown if word.startswith("--")]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize(
    "name", ["README.md", "docs/fine-tuning.md", "docs/layouts.md", "docs/gpus.md", "docs/checkpoints.md"]
)
def test_the_commands_of_a_page_run_with_a_tiny_model_in_place_of_the_real_one(name, tmp_path, monkeypatch):
    save_tiny_model("llama", tmp_path / "tiny", vocab_size=VOCAB_SIZE, max_position_embeddings=256)
    write_tokenizer(tmp_path / "tiny")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    assert commands(ROOT / name)
    for words in commands(ROOT / name):
        assert main(["tiny" if word.startswith("HuggingFaceTB/") else word for word in words]) == 0, words


def test_the_python_example_runs(tmp_path):
    (tmp_path / "script.py").write_text(blocks(ROOT / "docs/python-api.md", "python")[0])
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True)
    assert (tmp_path / "runs/from-python/iter_0000004").is_dir()
