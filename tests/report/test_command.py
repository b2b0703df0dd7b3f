"""The `torchwick` command."""

import os
import subprocess
import sys

import pytest
import torch
from oracle import cases

import torchwick
from torchwick.host import cache
from torchwick.report.command import main

SCRIPT = """
import sys, torch, neighbour
from torch import compile
net = torch.nn.Identity()
net.compile()
double = compile(lambda x: x * neighbour.TWO, backend="eager")
print(__name__, sys.argv[1:], double(net(torch.ones(()))).item(), hasattr(double, "torchwick_compiler"))
sys.exit(7)
"""


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            code = main(arguments)
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def saved(tmp_path):
    program = torchwick.export(torch.nn.Linear(4, 2), (torch.ones(3, 4),), dynamic={"input": [0]})
    torchwick.save(program, tmp_path / "net.wick")
    return "net.wick"


def test_run_in_a_new_process(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").write_text("import sys\nTWO = 2\nassert 'transformers' not in sys.modules")
    arguments = [sys.executable, "-m", "torchwick", "run", "--check", tmp_path / "script.py", "--help", "--", "-x"]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (7, "__main__ ['--help', '--', '-x'] 2.0 True\n"), done.stderr


def test_a_failing_script_shows_its_own_frames(command, tmp_path):
    (tmp_path / "script.py").write_text("1 / 0")
    earlier = torch.compile
    code, _, errors = command("run", "script.py")
    assert code == 1 and "ZeroDivisionError" in errors and errors.count("File ") == 1
    assert torch.compile is earlier


def test_show(command, saved):
    code, text, _ = command("show", saved, "--graph", "--weights")
    assert code == 0
    for part in ("10 weights in 2 tensors", "forward(input)", "input: f32[s0,4]", "result: f32[s0,2]", "f32[2,4]"):
        assert part in text


def test_bench_a_program(command, saved):
    code, text, progress = command("bench", saved, "--runs", "2", "--size", "s0=5")
    assert code == 0 and "forward(f32[5,4])" in text and "same" in text and "1 native kernel" in text
    assert "Compiling forward" in progress


def test_bench_a_folder(command, tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1}
    transformers.BertModel(transformers.BertConfig(vocab_size=9, **sizes)).save_pretrained(tmp_path / "tiny")
    code, text, _ = command("bench", "tiny", "--runs", "1", "--length", "4")
    assert code == 0 and "i64[1,4]" in text and "same" in text
    assert command("bench", "tiny", "--length", "9999")[0] == 2
    code, text, progress = command("bench", "tiny", "--runs", "1", "--length", "4", "--precisions", "int8", "bfloat16")
    errors = {line.split()[0]: float(line.split()[-1]) for line in text.strip().splitlines()[-3:]}
    assert code == 0 and "Quantizing to int8" in progress and 0 == errors["float32"] <= errors["int8"] < 0.05


def test_cache(command, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHWICK_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TORCHWICK_CACHE_MB", "1")
    cache.keep("key", b"code")
    (cache.folder() / "notes.txt").touch()
    assert "1 file, 36 bytes" in command("cache")[1]
    assert command("cache", "clear")[0] == 0
    assert os.listdir(cache.folder()) == ["notes.txt"]


BAD = {
    "no command": ((), "required"),
    "no script": (("run", "absent.py"), "absent.py is not a file"),
    "no file": (("show", "absent.wick"), "absent.wick cannot be loaded"),
    "no program": (("bench", "absent.wick"), "no file or folder absent.wick"),
    "foreign file": (("show", __file__), "cannot be loaded"),
    "no runs": (("bench", "net.wick", "--runs", "0"), "positive integer"),
    "no such size": (("bench", "net.wick", "--size", "batch=2"), "Those that vary: s0"),
    "no such precision": (("bench", "net.wick", "--precisions", "int3"), "invalid choice"),
    "a program's precision": (("bench", "net.wick", "--precisions"), "before it is exported"),
    "wrong option": (("bench", "net.wick", "--batch", "2"), "--size"),
}


@cases("case", BAD)
def test_bad_input(command, saved, case):
    code, text, errors = command(*case[0])
    assert code == 2 and not text and case[1] in errors


@pytest.mark.parametrize("name", ["", "run", "bench", "show", "cache", "doctor"])
def test_help(command, name):
    code, text, _ = command(*name.split(), "--help")
    assert code == 0 and text.startswith(f"usage: torchwick {name}")
