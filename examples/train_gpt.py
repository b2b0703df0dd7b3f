"""Trains a small character-level GPT. Forward, backward, clipping and AdamW are one compiled graph."""

import argparse
import pathlib
import sys
import time

import torch
from rich.progress import Progress, TextColumn
from torch import nn
from torch.nn import functional

import torchwick

LAYERS, WIDTH, HEADS, CONTEXT, BATCH, DROPOUT = 4, 128, 4, 128, 16, 0.1
PROJECT = pathlib.Path(__file__).resolve().parent.parent


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        self.dropout = nn.Dropout(DROPOUT)

    def forward(self, x):
        heads = self.qkv(self.before_attention(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        dropout = DROPOUT if self.training else 0.0
        attended = functional.scaled_dot_product_attention(*heads, dropout_p=dropout, is_causal=True)
        x = x + self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp(self.before_mlp(x)))


class GPT(nn.Module):
    def __init__(self, symbols):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(symbols, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.body = nn.Sequential(nn.Dropout(DROPOUT), *(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, symbols)

    def forward(self, ids):
        return self.head(self.body(self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))))


def training_step(model, optimizer):
    def step(inputs, targets):
        loss = functional.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def batch_from(ids):
    windows = ids.unfold(0, CONTEXT + 1, 1)[torch.randint(len(ids) - CONTEXT, [BATCH])]
    return windows[:, :-1], windows[:, 1:]


@torch.no_grad()
def sample(model, ids, count):
    for _ in range(count):
        chances = model(ids[None, -CONTEXT:])[0, -1].softmax(-1)
        ids = torch.cat([ids, torch.multinomial(chances, 1)])
    return ids


def read_text(path):
    files = [path] if path else [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]
    try:
        text = "".join(file.read_text(encoding="utf-8") for file in files)
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read the text: {error}")
    if len(text) <= CONTEXT:
        sys.exit(f"The text must be longer than {CONTEXT} characters, and has {len(text)}.")
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=pathlib.Path, help="a UTF-8 file; the project's docs by default")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--eager", action="store_true", help="do not compile")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    text = read_text(options.text)
    numbers = {symbol: number for number, symbol in enumerate(sorted(set(text)))}
    ids = torch.tensor([numbers[symbol] for symbol in text])

    torch.manual_seed(0)
    model = GPT(len(numbers))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
    step = torchwick.compile(training_step(model, optimizer), fullgraph=True, disable=options.eager)

    start = time.perf_counter()
    with Progress(*Progress.get_default_columns(), TextColumn("{task.fields[status]}")) as progress:
        task = progress.add_task("Training", total=options.steps, status="")
        for _ in range(options.steps):
            loss = step(*batch_from(ids))
            schedule.step()
            progress.update(task, advance=1, status=f"loss {loss:.3f}")
    seconds, compiles = time.perf_counter() - start, torchwick.stats(step).compiles
    print(f"Loss {loss:.3f} after {options.steps} steps, in {seconds:.1f} s with {compiles} compiles. A sample:\n")
    print("".join(list(numbers)[number] for number in sample(model.eval(), ids[:16], 200)))


if __name__ == "__main__":
    main()
