"""The examples in the docs and in `examples/` do what they say."""

import doctest
import io
import math
import os
import pathlib
import re
import runpy
import subprocess
import sys

import pytest
import tokenizers
import transformers

import torchwick

ROOT = pathlib.Path(__file__).parent.parent


def printed_by(example, capsys):
    runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
    return capsys.readouterr().out


@pytest.mark.parametrize(
    "page", [f"docs/{page.name}" for page in sorted(ROOT.glob("docs/*.md")) if ">>>" in page.read_text()]
)
def test_page(page):
    text = (ROOT / page).read_text().replace("```", "")
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    results = doctest.DocTestRunner(optionflags=flags).run(doctest.DocTestParser().get_doctest(text, {}, page, page, 0))
    assert results.attempted and not results.failed


def test_the_recipes():
    """In a process of their own, as they add to the compiler's tables."""
    recipes = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    assert len(recipes) == 3
    subprocess.run([sys.executable, "-c", "\n".join(recipes)], check=True, env=os.environ | {"TORCHWICK_CACHE_MB": "0"})


def test_the_cost_estimate(capsys):
    numbers = [float(line.split()[-2]) for line in printed_by("estimate_cost.py", capsys).splitlines()]
    billions, teraflops, gibibytes = numbers
    tokens = 8 * 2048
    assert billions == 4.83
    assert 1 < teraflops * 1e12 / (6 * billions * 1e9 * tokens) < 1.15  # the rule of thumb, plus attention
    activations = 24 * tokens * (16384 + 8 * 4096) * 4  # what each layer saves for backward
    assert 0.9 < gibibytes * 2**30 / (4 * billions * 1e9 + activations) < 1.15


def test_the_rewrite(capsys):
    rewrote, difference = printed_by("rewrite_graph.py", capsys).splitlines()
    assert rewrote == "rewrote 2 nodes"
    assert 0 < float(difference.split()[2].rstrip(",")) < 1e-3 and difference.endswith("in 3 kernels")


def test_the_demo_without_a_network(capsys, monkeypatch):
    def unreachable(name):
        raise OSError("no network")

    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", unreachable)
    lines = printed_by("demo.py", capsys).splitlines()
    assert "random weights" in lines[0]
    assert float(lines[-1].removeprefix("Largest difference")) < 1e-4


@pytest.mark.sweep
def test_the_chat(capsys, monkeypatch, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)).save_pretrained(tmp_path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(32)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{% for message in messages %}w3 w4 {{ message.content }} w5 {% endfor %}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(tmp_path)
    monkeypatch.setattr("sys.argv", ["chat.py", str(tmp_path / "chat"), "--model", str(tmp_path), "--tokens", "3"])
    monkeypatch.setattr("sys.stdin", io.StringIO("w7 w8\nw9\n"))
    assert re.fullmatch(r"(> w\d+( w\d+){0,2}\n){2}> ", printed_by("chat.py", capsys))
    assert "torchwick.growing_loop" in torchwick.load(tmp_path / "chat").graph.ops()


@pytest.mark.sweep
def test_training_the_small_gpt(capsys, monkeypatch, tmp_path):
    (tmp_path / "text").write_text("to be or not " * 40)
    monkeypatch.setattr("sys.argv", ["train_gpt.py", str(tmp_path / "text"), "--steps", "6"])
    loss, compiles = re.search(
        r"Loss (\S+) after 6 steps.* with (\d+) compiles", printed_by("train_gpt.py", capsys)
    ).groups()
    assert float(loss) < math.log(7) and int(compiles) == 1
