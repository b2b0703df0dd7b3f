"""How long a service waits for compiles: of a deep model, of a second model or adapter, and in the background.

Each figure is the median over new processes with empty caches, and leaves out the imports.
"""

import argparse
import copy
import statistics

import torch
import transformers
from processes import Worker, answering, seconds_per_call
from reporting import duration, report, table
from workloads import MODELS

import torchwick

THREADS, ROUNDS = 2, 3
SHAPES = [(1, 12), (1, 40), (4, 23), (8, 64), (1, 7), (3, 100), (2, 31)] * 3


def stall(compiled, args):
    """The first call, less a steady one."""
    return seconds_per_call(compiled, args) - min(seconds_per_call(compiled, args) for _ in range(3))


def depth(layers):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 8, "vocab_size": 100}
    model = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=int(layers), use_cache=False, **sizes))
    return [stall(torchwick.compile(model.eval(), fullgraph=True), [torch.ones(1, 16, dtype=torch.long)])]


def second_model():
    model, args = MODELS["bert"]()
    return [stall(torchwick.compile(each, fullgraph=True), args) for each in (model, copy.deepcopy(model))]


def second_adapter():
    import peft

    model, args = MODELS["bert"]()
    config = peft.LoraConfig(target_modules=["query", "value"], init_lora_weights=False)
    model = peft.get_peft_model(model, config, "first")
    model.add_adapter("second", config)
    compiled = torchwick.compile(model.eval(), fullgraph=True)
    first = stall(compiled, args)
    model.set_adapter("second")
    return [first, stall(compiled, args)]


def slowest_call(how):
    """Over mixed shapes, less eager's time for that shape."""
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    calls = [(torch.ones(shape, dtype=torch.long),) * 2 for shape in SHAPES]
    eager = [min(seconds_per_call(model, args) for _ in range(2)) for args in calls]
    compiled = torchwick.compile(model, options={"background": how == "background"})
    return [max(seconds_per_call(compiled, args) - usual for args, usual in zip(calls, eager))]


PARTS = {part.__name__: part for part in (depth, second_model, second_adapter, slowest_call)}


def measured(*arguments):
    def once():
        with Worker(["stalls.py", "--serve", *arguments]) as worker:
            return worker.facts

    return list(map(statistics.median, zip(*(once() for _ in range(ROUNDS)))))


def rows():
    for what, beside, (theirs, ours) in [
        ("Compiling a small Llama of 120 layers", "12 layers", measured("depth", 12) + measured("depth", 120)),
        ("A second BERT of the same build", "the first", measured("second_model")),
        ("A second LoRA adapter on BERT", "the first", measured("second_adapter")),
        (
            "MiniLM's longest wait over mixed shapes, with `background`",
            "without",
            measured("slowest_call", "blocking") + measured("slowest_call", "background"),
        ),
    ]:
        yield what, duration(ours), f"{beside} {duration(theirs)}", f"{ours / theirs:.2f}x"


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--serve", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.serve:
        return report("stalls", table(["What", "Time", "Beside", "Ratio"], list(rows())))
    answer = answering()
    torch.set_num_threads(THREADS)
    torchwick.compile(torch.sin)(torch.ones(1))
    answer(PARTS[options.serve[0]](*options.serve[1:]))


if __name__ == "__main__":
    main()
