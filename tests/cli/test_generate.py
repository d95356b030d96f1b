import json
import subprocess
import sys

import pytest
import torch

import anyshard
from anyshard.cli.main import main
from anyshard.config.data import TokenizerConfig
from anyshard.data.text.tokenizer import load_tokenizer
from anyshard.inference.prompting import Printer
from anyshard.inference.stops import Stops
from tests.support.models import save_tiny_model
from tests.support.runs import AWKWARD
from tests.support.tokenizers import VOCAB_SIZE, write_tokenizer

PROMPTS = ["the cat", "an answer, in full:", "é"]
ASK = [word for prompt in PROMPTS for word in ("--prompt", prompt)]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    import transformers

    folder = tmp_path_factory.mktemp("model")
    model = save_tiny_model("llama3", folder, vocab_size=VOCAB_SIZE + 1)
    write_tokenizer(folder, adds_start=True)
    return folder, model, transformers.AutoTokenizer.from_pretrained(folder)


def generate(capfd, folder, *words, flag="--hf-model"):
    capfd.readouterr()
    assert main(["generate", flag, str(folder), "--max-new-tokens", "8", *words]) == 0
    output = capfd.readouterr().out
    return [json.loads(line) for line in output.splitlines()] if {"--json", "--log-probs"} & set(words) else output


def greedy(model, ids):
    return model.generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False, eos_token_id=0)[
        0, len(ids) :
    ].tolist()


def test_each_prompt_gets_a_line_with_the_tokens_of_transformers(tiny, capfd):
    folder, model, tokenizer = tiny
    expected = [greedy(model, tokenizer.encode(prompt)) for prompt in PROMPTS]
    lines = generate(capfd, folder, *ASK, "--json", "--temperature", "0", "--tp", "2")
    assert [line["tokens"] for line in lines] == expected
    assert [line["text"] for line in lines] == tokenizer.batch_decode(expected, skip_special_tokens=True)
    shown = generate(capfd, folder, *ASK, "--nproc-per-node", "2")
    assert shown == "\n".join(f">>> {prompt}\n{line['text']}\n" for prompt, line in zip(PROMPTS, lines))


def test_a_chat_goes_through_the_template(tiny, capfd):
    folder, model, tokenizer = tiny
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "the cat"}]
    for words, messages in ((["--chat"], chat[1:]), (["--system-prompt", "Be brief."], chat)):
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert generate(capfd, folder, "--prompt", "the cat", "--json", *words)[0]["tokens"] == greedy(model, ids)


def test_prompts_from_a_file_are_seeded_in_turn_and_end_at_a_stop_token(tiny, capfd, tmp_path):
    (tmp_path / "prompts.txt").write_text("the cat\n\nthe cat\r\n")
    warm = ["--temperature", "1", "--log-probs"]
    first, second = generate(capfd, tiny[0], "--prompt-file", str(tmp_path / "prompts.txt"), "--seed", "4", *warm)
    assert first["tokens"] != second["tokens"] and len(second["log_probs"]) == 8
    stop = tiny[2].convert_ids_to_tokens(second["tokens"][2])
    (cut,) = generate(capfd, tiny[0], "--prompt", "the cat", "--seed", "5", f"--stop-tokens={stop}", *warm)
    assert (cut["tokens"], cut["finished_by"]) == (second["tokens"][:3], "stop")


def test_a_stop_string_ends_its_completion_and_the_next_one_is_printed(tiny, capfd):
    folder, model, tokenizer = tiny
    whole = tokenizer.decode(greedy(model, tokenizer.encode("the cat")), skip_special_tokens=True)
    stop = next(letter for letter in whole[:-1] if letter.isascii() and letter.isalnum())
    words = ["--prompt", "the cat", "--prompt", "the cat", "--max-new-tokens", "8", "--stop-strings", stop]
    capfd.readouterr()
    assert main(["generate", "--hf-model", str(folder), *words]) == 0
    assert capfd.readouterr().out == "\n".join([f">>> the cat\n{whole[: whole.index(stop) + 1]}\n"] * 2)


def test_the_generation_config_is_the_default(capfd, tmp_path):
    save_tiny_model("llama3", tmp_path, vocab_size=VOCAB_SIZE)
    write_tokenizer(tmp_path)
    spelled_out = generate(capfd, tmp_path, *ASK, "--json", "--temperature", "1.5", "--top-k", "7")
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "temperature": 1.5, "top_k": 7}')
    assert generate(capfd, tmp_path, *ASK, "--json") == spelled_out
    assert generate(capfd, tmp_path, *ASK, "--json", "--temperature", "0") != spelled_out


def test_a_runs_checkpoint_generates_as_its_export_does(capfd, tmp_path):
    anyshard.train(AWKWARD | {"train_iters": 1, "save": tmp_path / "run", "export_hf": tmp_path / "hf"})
    words = ["--prompt", "1 2 3", "--json"]
    (line,) = generate(capfd, tmp_path / "run", *words, flag="--load")
    assert [line] == generate(capfd, tmp_path / "hf", *words) and line["text"].split() == list(map(str, line["tokens"]))


def test_text_is_shown_as_it_comes_in_whole_characters_and_in_order(tiny, capsys):
    tokenizer = load_tokenizer(TokenizerConfig(tokenizer_model=tiny[0]), {})
    printer = Printer(tokenizer, ["A", "B"], [9, 9], Stops(anyshard.Sampling(stop_ids=[0]), tokenizer))
    x, half, other_half, y = tokenizer.encode("xéy")[1:]
    shown = []
    for index, token in [(0, x), (1, y), (0, half), (0, other_half), (0, 0), (1, x)]:
        printer.add(index, token)
        shown.append(capsys.readouterr().out)
    assert shown == [">>> A\nx", "", "", "é", "\n\n>>> B\ny", "x"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--prompt", "x " * 40, "--pp", "2"], "leaves no room in the model's context of 64"),
        (["--prompt", "x", "--prompt", "\udcff"], "prompt 2 cannot be read"),
        ([], "nothing to continue"),
        (["--prompt", "two", "words", "--prompt", "x"], "quote it"),
        (["--prompt-file", "absent.txt"], "cannot be read"),
        (["--prompt", "x", "--top-p", "2"], "--top-p is '2'"),
        (["--prompt", "x", "--stop-tokens", "several"], "each must be one"),
        (["--prompt", "x", "--load", "absent"], "--load absent does not exist"),
        (["--prompt", "x", "--temprature", "1"], "unknown flag --temprature; did you mean --temperature?"),
    ],
)
def test_bad_input_gets_one_message(tiny, capfd, words, message):
    capfd.readouterr()
    assert main(["generate", "--hf-model", str(tiny[0]), *words]) == 2
    output, errors = capfd.readouterr()
    assert message in errors and not output and len(errors.splitlines()) == 1


def test_help_needs_no_torch():
    script = (
        "import sys; from anyshard.cli.main import main; main(['generate', '-h']); sys.exit('torch' in sys.modules)"
    )
    assert (
        "--prompt" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    )
