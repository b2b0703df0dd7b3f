"""Exports and saves pretrained models, and checks them at other sizes in a process that cannot import transformers."""

import pathlib
import subprocess
import sys
import tempfile
import time

import torch

import torchwick

TOLERANCE = 1e-4  # of the largest magnitude in the result


def pretrained(loader, name):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, loader).from_pretrained(name, dtype=torch.float32).eval()


def tokens(batch, length):
    ids = torch.randint(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids).tril(max(length - 3, 0))}


def minilm():
    model = pretrained("AutoModel", "sentence-transformers/all-MiniLM-L6-v2")
    program = torchwick.export(model, (), tokens(2, 16), dynamic={"input_ids": [0, 1], "attention_mask": [0, 1]})
    return model, program, [tokens(*shape) for shape in [(1, 40), (5, 9), (3, 128), (1, 1), (1, 512)]]


def resnet50():
    model = pretrained("AutoModelForImageClassification", "microsoft/resnet-50")
    program = torchwick.export(model, (torch.randn(1, 3, 224, 224),), dynamic={"pixel_values": [0, 2, 3]})
    shapes = [(3, 3, 224, 224), (1, 3, 160, 192), (2, 3, 97, 64)]
    return model, program, [{"pixel_values": torch.randn(shape)} for shape in shapes]


def smollm2():
    model = pretrained("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct")
    ids = tokens(2, 8)["input_ids"]
    program = torchwick.export(
        {"prefill": model, "step": model},
        {"prefill": (ids,), "step": (ids[:, :1],)},
        {"step": {"cache": model(ids).cache}},
        dynamic={"prefill": {"input_ids": [0, 1]}, "step": {"input_ids": [0], "cache": [0, 2]}},
    )
    return model, program, [{"input_ids": tokens(*shape)["input_ids"]} for shape in [(1, 24), (3, 9)]]


def decoded(prefill, step, input_ids):
    """The logits of all but the last three tokens at once, and then of those one by one."""
    output = prefill(input_ids[:, :-3])
    logits = [output.logits]
    for position in (-3, -2, -1):
        output = step(input_ids[:, position, None], cache=output.cache)
        logits.append(output.logits)
    return {"logits": torch.cat(logits, 1)}


def save(name, folder):
    start = time.perf_counter()
    model, program, calls = globals()[name]()
    torchwick.save(program, folder / "program")
    print(f"{name}: {(folder / 'program').stat().st_size >> 20} MiB after {time.perf_counter() - start:.1f} s")
    wanted = [decoded(model, model, **call) if "step" in program.methods else dict(model(**call)) for call in calls]
    torch.save(list(zip(calls, wanted)), folder / "answers")


def check(folder):
    sys.modules["transformers"] = None
    start = time.perf_counter()
    program = torchwick.load(folder / "program")
    print(f"  loaded in {time.perf_counter() - start:.2f} s")
    for call, wanted in torch.load(folder / "answers"):
        got = decoded(program.prefill, program.step, **call) if "step" in program.methods else program(**call)
        assert list(got) == list(wanted)
        error = max(float((got[key] - want).abs().max() / want.abs().max()) for key, want in wanted.items())
        print(f"  {tuple(next(iter(call.values())).shape)}: relative error {error:.1e}")
        assert error <= TOLERANCE
    stats = torchwick.stats(program)
    print(f"  {stats}")
    assert not stats.eager_calls and not stats.fallbacks


@torch.no_grad()
def main(*arguments):
    torch.manual_seed(0)
    if arguments[:1] == ("--check",):
        return check(pathlib.Path(arguments[1]))
    for name in arguments or ("minilm", "resnet50", "smollm2"):
        with tempfile.TemporaryDirectory() as folder:
            save(name, pathlib.Path(folder))
            subprocess.run([sys.executable, "-u", __file__, "--check", folder], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
