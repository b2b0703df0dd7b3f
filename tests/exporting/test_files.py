"""The file format: what it keeps, and what it refuses."""

import io
import json
import os
import pathlib
import signal
import subprocess
import sys
import time

import pytest
import safetensors.torch
import torch
from exporting import specimens
from oracle import assert_same, cases

import torchwick

HERE = pathlib.Path(__file__).parent
VERSION_1 = HERE / "version_1.torchwick"


def test_version_1_still_opens():
    program, model = torchwick.load(VERSION_1), specimens.Specimen()
    with torch.no_grad():
        for ids in (specimens.calls(5)["forward"][0], torch.full((2, 3), 2)):
            assert_same(tuple(program(ids)), tuple(model(ids)))
    for size in (1, 3):
        mine, theirs = (specimens.calls(size)["accumulate"] for _ in range(2))
        rows = [mine[0].requires_grad_(), theirs[0].requires_grad_()]
        got, want = program.accumulate(*mine), model.accumulate(*theirs)
        assert_same((got, mine), (want, theirs))
        assert_same(*(torch.autograd.grad(out["ys"].sum(), x) for out, x in zip((got, want), rows)))
    assert_same(dict(program.state_dict()), dict(model.state_dict()))


def test_version_2_still_opens():
    program = torchwick.load(VERSION_1.with_name("version_2.torchwick"), allow_ops=["specimens::halved"])
    for sizes in ((2, 9.0), (3, 0.0), (6, 30.0)):
        mine, theirs = specimens.growing_call(*sizes), specimens.growing_call(*sizes)
        assert_same((program(*mine), mine), (specimens.grows(*theirs), theirs))
    assert not torchwick.stats(program).eager_calls


def test_a_custom_op_loads_only_if_it_is_allowed_and_registered(tmp_path):
    contents = VERSION_1.with_name("version_2.torchwick").read_bytes()
    assert "allow_ops=['specimens::halved']" in refusal(tmp_path / "program", contents)
    header, weights, program = specimens.opened(contents)
    for name, message in (("specimens::absent", "is not registered"), ("aten::from_file", "not among those")):
        text = json.dumps(program).replace("specimens.halved", name.replace("::", "."))
        with pytest.raises(torchwick.LoadError, match=message):
            torchwick.load(io.BytesIO(specimens.sealed(header, weights, text.encode())), allow_ops=[name])
    with pytest.raises(TypeError, match="qualified names"):
        torchwick.load(VERSION_1, allow_ops=["halved"])


def test_weights_stay_tied_and_never_write_to_the_file(tmp_path):
    torchwick.save(torchwick.load(VERSION_1), path := tmp_path / "copy")
    contents, program = path.read_bytes(), torchwick.load(path)
    assert program.head.weight is program.embed.weight
    program.head.weight.data.fill_(3)
    assert program.column.tolist() == [3] * 6 and path.read_bytes() == contents
    if sys.platform == "linux":
        assert str(path) in pathlib.Path("/proc/self/maps").read_text()
    torchwick.save(program, path)
    assert_same(safetensors.torch.load_file(path)["embed.weight"], torch.full((6, 4), 3.0))


def test_a_process_without_the_source_gets_plain_containers(tmp_path):
    import transformers

    config = transformers.BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
    model, ids = transformers.BertModel(config).eval(), torch.randint(9, (3, 7))
    torchwick.save(torchwick.export(model, (ids[:2, :4],), dynamic={"input_ids": {1: (2, 512)}}), tmp_path / "bert")
    torch.save((ids[:2], dict(model(ids[:2]))), tmp_path / "answer")
    script = f"""
import sys, torch, torchwick
sys.modules["transformers"] = None
ids, want = torch.load({str(tmp_path / "answer")!r})
with torch.no_grad():
    got = torchwick.load({str(tmp_path / "bert")!r})(ids)
    verdict = torchwick.load({str(VERSION_1)!r})(ids[:, :3] % 6)
torch.testing.assert_close(dict(got), want)
assert isinstance(got, dict) and got[0] is got.last_hidden_state and verdict.scores is verdict[0]
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def refusal(path, contents):
    path.write_bytes(contents)
    start = time.process_time()
    with pytest.raises(torchwick.LoadError, match=path.name) as caught:
        torchwick.load(path)
    assert time.process_time() - start < 2
    return str(caught.value)


def test_cut_altered_and_foreign_files(tmp_path):
    contents, path = VERSION_1.read_bytes(), tmp_path / "bad"
    for place in [*range(12), *range(12, len(contents), 97), len(contents) - 1]:
        refusal(path, contents[:place])
        refusal(path, contents[:place] + bytes([contents[place] ^ 4]) + contents[place + 1 :])
    assert "after its end" in refusal(path, contents + b"\0")
    torch.save({}, path)
    for foreign in (path.read_bytes(), safetensors.torch.save({"x": torch.ones(2)}), b"\xff" * 8 + b"{}"):
        assert "not a torchwick program" in refusal(path, foreign)
    getattr(os, "mkfifo", os.mkdir)(tmp_path / "pipe")
    for other in (tmp_path, tmp_path / "absent", tmp_path / "pipe"):
        with pytest.raises(torchwick.LoadError):
            torchwick.load(other)


def test_newer_and_oversized_files(tmp_path):
    (header, weights, program), path = specimens.opened(VERSION_1.read_bytes()), tmp_path / "bad"
    newer = header | {"__metadata__": {"format": "torchwick", "version": "3"}}
    assert "newer torchwick" in refusal(path, specimens.sealed(newer, weights, program))
    assert "128 deep" in refusal(path, specimens.sealed(header, weights, b'["\\"",' * 10**5))
    assert "64 MiB" in refusal(path, specimens.sealed(header, weights, b" " * 2**26 + b"{}"))


def first(program):
    return program["methods"]["forward"]["variants"][0]


def node(program, op):
    return next(node for node in first(program)["graph"]["nodes"] if node["op"] == op)


def squarings(program):
    numbers = first(program)["numbers"]
    numbers += [{"op": "mul", "of": [{"number": n}] * 2} for n in (0, *range(len(numbers), len(numbers) + 99))]


def long_division(program):
    numbers = first(program)["numbers"]

    def added(entry):
        numbers.append(entry)
        return {"number": len(numbers) - 1}

    power = total = last = added({"example": 2, "least": 2})
    for _ in range(60):
        total = added({"op": "add", "of": [total, last := added({"example": 2, "least": 2})]})
    for _ in range(8):
        power = added({"op": "mul", "of": [power, last]})
    added({"op": "floordiv", "of": [power, total]})


MEAN = "aten.mean.dim"
FORGERIES = {
    "'aten.from_file.default', which is not among": lambda p: node(p, MEAN).update(op="aten.from_file.default"),
    "'aten.add.t', which is not among": lambda p: node(p, MEAN).update(op="aten.add.t"),
    "arguments that it does not take": lambda p: node(p, MEAN).update(kwargs={"dtype=exit(),x": 1}),
    "is given 99 as `dtype`": lambda p: node(p, MEAN).update(kwargs={"dtype": 99}),
    "is declared": lambda p: node(p, MEAN).update(result={"type": 0}),
    "refers to entry 99": lambda p: node(p, MEAN).update(args=[{"value": 99}, [1]]),
    "reaches outside the tensor": lambda p: node(p, MEAN).update(
        op="aten.as_strided.default", args=[node(p, MEAN)["args"][0], [2, 4], [900, 1]]
    ),
    "reaches outside it": lambda p: p["tensors"][0].update(offset=9),
    "unknown operation": lambda p: first(p)["numbers"].append({"op": "exit", "of": [1]}),
    "expression is too intricate": squarings,
    "expressions are too intricate": long_division,
    "`torchwick.cond` has": lambda p: node(p, "torchwick.cond")["graphs"]["then"].update(outputs=[]),
    "a method cannot be named": lambda p: p["methods"].update(train=p["methods"]["forward"]),
}


@pytest.mark.parametrize("message", FORGERIES)
def test_a_matching_checksum_is_not_enough(message, tmp_path):
    header, weights, program = specimens.opened(VERSION_1.read_bytes())
    FORGERIES[message](program)
    assert message in refusal(tmp_path / "forged", specimens.sealed(header, weights, program))


@cases("name", {"not imported": "this:s", "not a record": "subprocess:Popen", "a function": "os:getcwd"})
def test_a_file_cannot_choose_what_is_imported_or_made(name, tmp_path):
    header, weights, program = specimens.opened(VERSION_1.read_bytes())
    first(program)["result"] = {"kind": "object", "class": name, "attributes": {"args": {"slot": 0}}}
    (tmp_path / "forged").write_bytes(specimens.sealed(header, weights, program))
    with torch.no_grad():
        result = torchwick.load(tmp_path / "forged")(*specimens.calls()["forward"])
    assert type(result).__name__ == "SimpleNamespace" and "this" not in sys.modules


@pytest.mark.linux
def test_a_full_disk_leaves_the_old_file(tmp_path):
    import resource

    (path := tmp_path / "program").write_bytes(b"old")
    program, limits = torchwick.load(VERSION_1), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            torchwick.save(program, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == b"old" and os.listdir(tmp_path) == ["program"]


def test_the_old_file_stays_until_the_new_one_is_on_disk(tmp_path, monkeypatch):
    """So a kill at any moment leaves one of them."""
    (path := tmp_path / "program").write_bytes(b"old")
    seen = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: seen.append(path.read_bytes()))
    torchwick.save(torchwick.load(VERSION_1), path)
    assert seen == [b"old", path.read_bytes()][: 1 if sys.platform == "win32" else 2]  # which flushes no folder


KILLED_WHILE_SAVING = """
import resource, signal, sys, torchwick

program, save = torchwick.load(sys.argv[1]), torchwick.save
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # so the system kills it when a file outgrows the limit
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
save(program, sys.argv[1])
"""


@pytest.mark.linux
def test_a_kill_in_the_middle_of_a_write_leaves_the_old_file(tmp_path):
    (path := tmp_path / "program").write_bytes(VERSION_1.read_bytes())
    finished = subprocess.run([sys.executable, "-B", "-c", KILLED_WHILE_SAVING, path], check=False)
    assert finished.returncode == -signal.SIGXFSZ and path.read_bytes() == VERSION_1.read_bytes()
    assert [partial.stat().st_size for partial in tmp_path.glob(".*.partial")] == [1000]


UNSAVABLE = {
    "`Clipped`, whose backward only `export`": lambda x: specimens.Clipped.apply(x),
    r"'aten.special_bessel_j0.default'.*test_files.py": lambda x: torch.special.bessel_j0(x),
    r"as `result\[1\]`": lambda x: (x + 1, len),
    "Generator": lambda x: torch.randn(2, generator=torch.default_generator),
}


@pytest.mark.parametrize("message", UNSAVABLE)
def test_what_a_file_cannot_hold(message, tmp_path):
    program = torchwick.trace(UNSAVABLE[message], torch.ones(2))
    with pytest.raises(torchwick.Error, match=message):
        torchwick.save(program, tmp_path / "program")
    assert not os.listdir(tmp_path)


def test_a_trace_keeps_its_control_flow_and_checks(tmp_path):
    def halve(x, *, total):
        total.add_(x.sum())
        (y,) = torchwick.while_loop(lambda y: y.max() > 1, lambda y: (y / 2,), (x,))
        return torchwick.cond(y.min() > 0, torch.sin, torch.cos, (y,)) if x.sum() > 0 else None, x.shape

    for outplace in (False, True):
        example = {"x": torch.ones(3), "total": torch.zeros(())}
        torchwick.save(torchwick.trace(halve, example, force_outplace=outplace), tmp_path / "program")
        program, totals, x = torchwick.load(tmp_path / "program"), torch.zeros(2), torch.tensor([9.0, -1, 2, 3])
        assert_same(program(x=x, total=totals[0]), halve(x, total=totals[1]))
        assert totals.tolist() == [13, 13]
        with pytest.raises(torchwick.GuardFailed):
            program(x=-x, total=totals[0])


@pytest.mark.linux
def test_a_slice_of_the_fuzzer():
    subprocess.run([sys.executable, HERE / "fuzz_loader.py", "--count", "60"], check=True, timeout=300)
