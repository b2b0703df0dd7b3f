"""Saves pretrained generators whole, and checks their tokens and speed in a process that cannot import transformers."""

import functools
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time

import torch
from real_models import pretrained

import torchwick

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["Name three rivers in Europe.", "Why is the sky blue on a clear day, and red at sunset?", "Count to ten."]
TOKENS = {"max_new_tokens": 64}


def prompts(name, batches, prefix="", **options):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    encoded = (tokenizer([prefix + text for text in batch], return_tensors="pt", padding=True) for batch in batches)
    return [(batch.input_ids, batch.attention_mask) for batch in encoded]


def from_text(model, ids, mask, **options):
    return model.generate(ids, attention_mask=mask, **TOKENS, **options)


def smollm2(precision=None, batches=(TEXTS, TEXTS[1:2] * 2, TEXTS[:2]), rows=(2, 64), **options):
    model = pretrained("AutoModelForCausalLM", SMOLLM2)
    model = torchwick.quantize(model, precision) if precision else model
    ranges = {0: rows, 1: (4, 4096)}
    calls = prompts(SMOLLM2, batches, padding_side="left")
    return model, functools.partial(from_text, **options), calls, {"arg0": ranges, "arg1": ranges}


def t5():
    name, ranges = "google-t5/t5-small", {0: (2, 64), 1: (4, 512)}
    calls = prompts(name, (TEXTS, TEXTS[:2]), "translate English to German: ")
    return pretrained("AutoModelForSeq2SeqLM", name), from_text, calls, {"arg0": ranges, "arg1": ranges}


def whisper():
    """Its own `generate` goes on to cut the tokens up as a Python list, so this takes the one that it is built on."""
    from transformers import GenerationMixin

    model = pretrained("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny")
    config = model.generation_config
    start = [config.decoder_start_token_id, config.lang_to_id["<|en|>"], config.task_to_id["transcribe"]]

    def transcribe(model, features):
        first = torch.tensor([[*start, config.no_timestamps_token_id]])
        return GenerationMixin.generate(model, features, decoder_input_ids=first, **TOKENS)

    return model, transcribe, [(torch.randn(1, 80, 3000) * scale,) for scale in (0.5, 0.1)], False


ALONE = {"batches": (TEXTS[1:2], TEXTS[:1]), "rows": (1, 1)}
GENERATORS = {
    "smollm2": smollm2,
    "smollm2-sampling": functools.partial(smollm2, **ALONE, do_sample=True, top_p=0.9, temperature=0.8),
    "smollm2-int8": functools.partial(smollm2, "int8", **ALONE),
    "t5": t5,
    "whisper": whisper,
}


def seeded(run, args):
    torch.manual_seed(0)
    return run(*args)


def steady_seconds(run, args):
    times = []
    for _ in range(4):
        start = time.perf_counter()
        seeded(run, args)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def save(name, folder):
    model, generate, calls, dynamic = GENERATORS[name]()
    start = time.perf_counter()
    torchwick.save(
        torchwick.export(lambda *args: generate(model, *args), calls[0], dynamic=dynamic), folder / "program"
    )
    print(f"{name}: {(folder / 'program').stat().st_size >> 20} MiB after {time.perf_counter() - start:.1f} s")
    wanted = [seeded(functools.partial(generate, model), args) for args in calls]
    peer = functools.partial(generate, torchwick.compile(model))
    for args in calls:
        peer(*args)
    seconds = steady_seconds(peer, calls[-1])
    torch.save((calls, wanted, seconds, "int8" in name), folder / "answers")


def check(folder):
    sys.modules["transformers"] = None
    calls, wanted, seconds, is_quantized = torch.load(folder / "answers")
    start = time.perf_counter()
    program = torchwick.load(folder / "program")
    print(f"  loaded in {time.perf_counter() - start:.2f} s")
    for args, want in zip(calls, wanted):
        start, got = time.perf_counter(), seeded(program, args)
        print(
            f"  {tuple(args[0].shape)} to {tuple(got.shape)} in {time.perf_counter() - start:.2f} s:", got.equal(want)
        )
        agreed = args[0].shape[1] + 4  # a last bit can change a rounding, and then a token
        assert got[:, :agreed].equal(want[:, :agreed]) if is_quantized else got.equal(want)
    print(f"  {seconds / steady_seconds(program, calls[-1]):.2f}x as fast as compile(model).generate")
    print(f"  {(stats := torchwick.stats(program))}")
    assert stats.kernels and not stats.eager_calls


@torch.no_grad()
def main(*arguments):
    torch.manual_seed(0)
    if arguments[:1] == ("--check",):
        return check(pathlib.Path(arguments[1]))
    for name in arguments or GENERATORS:
        with tempfile.TemporaryDirectory() as folder:
            save(name, pathlib.Path(folder))
            subprocess.run([sys.executable, "-u", __file__, "--check", folder], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
