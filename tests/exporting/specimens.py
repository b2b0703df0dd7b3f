"""Small programs that between them use all of the file format, and the means to take a file apart and reseal it."""

import collections
import json
import math
import zlib

import torch
from torch import nn

import torchwick

Verdict = collections.namedtuple("Verdict", ["scores", "steps"])


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.5, 0.5)


def wave(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).mul(1.7).sin().view(shape)


class Specimen(nn.Module):
    """`version_1.torchwick` holds this model. Neither may ever change."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(6, 4), nn.Linear(4, 6, bias=False)
        self.embed.weight = self.head.weight = nn.Parameter(wave(6, 4))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self.register_buffer("column", self.head.weight.detach()[:, 1], persistent=False)

    def forward(self, ids, *, gain=2):
        self.calls.add_(1)
        hidden, steps = self.embed(ids).mean(1) * gain, 0
        if hidden.sum() > 0:  # noqa: SIM108
            hidden = hidden.tanh() * 4
        else:
            hidden = -hidden
        while hidden.abs().max() > 0.3:
            hidden, steps = hidden / 2, steps + 1
        return Verdict(self.head(hidden) + self.column, steps)

    def accumulate(self, rows, state):
        total, ys = torchwick.scan(lambda total, row: (total + row, total * row), state["total"], Clipped.apply(rows))
        state["total"] = total
        with torch.no_grad():
            scale = rows.abs().max()
        return {"ys": self.head(ys) * scale, "count": rows.shape[0] * 2 + 1}


def calls(size=2):
    """For each method, new arguments."""
    return {"forward": (torch.arange(size * 3).view(size, 3) % 6,), "accumulate": (wave(size, 4), {"total": wave(4)})}


def exported():
    model, dynamic = Specimen(), {"forward": {"ids": {0: (2, 64)}}, "accumulate": {"rows": [0]}}
    return torchwick.export({"forward": model, "accumulate": model.accumulate}, calls(), dynamic=dynamic)


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))
        self.norm = nn.LayerNorm(4)

    def forward(self, images):
        tokens = self.norm(self.body(images).flatten(2).transpose(1, 2))[:, None]
        mixed = nn.functional.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=True)
        low, high = mixed.split(2, -1)
        picked = torch.cat([high, low], -1)[:, 0, torch.tensor([0, 2])].to(torch.float64).softmax(-1)
        return picked[picked > 0.01].sum(), mixed.as_strided((2, 2), (1, 2)).cumsum(0)


class Assorted(nn.Module):
    """Many of these run on PyTorch's kernels."""

    def __init__(self):
        super().__init__()
        self.lstm, self.norm = nn.LSTM(4, 3, batch_first=True), nn.GroupNorm(2, 2)

    def forward(self, images):
        f = nn.functional
        large = f.interpolate(f.pad(self.norm(images), (1, 1, 1, 1), "reflect"), scale_factor=2, mode="bilinear")
        pooled, rows = f.adaptive_avg_pool2d(f.avg_pool2d(large, 3), 3), images[:, 0]
        best = rows.topk(2).indices
        mixed = rows.scatter(2, best, rows.gather(2, best).neg()).tril().repeat(1, 2, 1).roll(1, 1)
        loss = f.cross_entropy(rows[0], best[0, :, 0]) + torch.randn(3).sum() + torch.arange(1, 7, 2).sum()
        return pooled, self.lstm(mixed)[0], torch.fft.rfft(rows).abs(), f.unfold(images, 2), loss


class Permuted(nn.Module):
    """`version_1_layouts.torchwick` holds this model, with its weights stored flat. Neither may ever change."""

    def __init__(self):
        super().__init__()
        self.filters = nn.Parameter(wave(4, 2, 3, 3).contiguous(memory_format=torch.channels_last))
        self.encode = self.again = nn.Parameter(wave(3, 4).T)
        self.decode = nn.Parameter(self.encode.detach().T)
        self.register_buffer("shift", wave(4).expand(2, 4))

    def forward(self, images):
        pooled = nn.functional.conv2d(images, self.filters).mean((2, 3))
        return (pooled @ (self.encode + self.again)).tanh() @ self.decode + self.shift


def asks(images, table, **more):
    """It needs each check on layout, identity and order."""
    rows = images.contiguous().add_(1).reshape(-1, 8) * math.sqrt(images.shape[0] + 1)
    windows = images.as_strided((2, 2), (images.stride(3), images.stride(2)))
    heads = images[None, 0].to(memory_format=torch.channels_last)
    parts = [*table.values(), *more.values()]
    scale = 2 if images.is_contiguous() and images is not parts[0] else 3
    return nn.functional.group_norm(heads, 2) * scale, rows, windows, torch.cat(parts)


KEYWORDS = {"d": wave(1), "c": wave(2)}


def asking_call():
    return wave(2, 2, 4, 4), {"b": wave(2), "a": wave(3)}


def shifts(images):
    return images + images.storage_offset()


def bumps(images):
    return images[:1].mul_(2) + images


_library = torch.library.Library("specimens", "FRAGMENT")
if not hasattr(torch.ops.specimens, "halved"):  # this module may be imported under two names
    _library.define("halved(Tensor x, int times) -> Tensor")
    _library.impl("halved", lambda x, times: x / 2**times, "CompositeExplicitAutograd")
    _library.impl("halved", lambda x, times: torch.empty_like(x), "Meta")


@torch.no_grad()
def grows(state, limit):
    """`version_2.torchwick` holds this function, which needs all that is new in it. Neither may ever change."""
    state["halved"] = torch.ops.specimens.halved(state["rows"], 1)
    return _grown(state["rows"], limit)


def _grown(rows, limit):
    options = {"step": 0.5}
    if rows.sum() > 0:
        options["step"] = 1.0
    while rows[-1].sum() < limit:
        rows = torch.cat([rows, rows[-1:].abs() + options["step"]])
    return rows


def growing_call(rows=2, limit=9.0):
    return {"rows": wave(rows, 3)}, limit


def growing():
    return torchwick.export(grows, growing_call(), dynamic={"state": {0: (2, 9)}, "limit": (0.0, 99.0)})


def programs():
    """Each with the calls that it takes, and their keyword arguments."""
    images = (wave(2, 2, 4, 4),)
    asking = torchwick.export(asks, asking_call(), KEYWORDS, dynamic={"images": {0: (2, 9)}})
    return [
        (exported(), calls, {}),
        (growing(), lambda: {"forward": growing_call()}, {}),
        (torchwick.export(Vision().eval(), images, dynamic={"images": {0: (2, 9)}}), lambda: {"forward": images}, {}),
        (torchwick.export(Assorted(), images), lambda: {"forward": images}, {}),
        (torchwick.trace(Vision().eval(), images), lambda: {"forward": images}, {}),
        (asking, lambda: {"forward": asking_call()}, KEYWORDS),
        (torchwick.trace(shifts, images), lambda: {"forward": images}, {}),
        (torchwick.trace(bumps, wave(2, 3), force_outplace=True), lambda: {"forward": (wave(3, 2).T,)}, {}),
    ]


def opened(contents):
    """The header, the weights' bytes and the program."""
    base = 8 + int.from_bytes(contents[:8], "little")
    header = json.loads(contents[8:base])
    start, stop = header["torchwick.program"]["data_offsets"]
    return header, contents[base : base + start], json.loads(contents[base + start : base + stop])


def with_checksum(contents):
    return contents + zlib.crc32(contents).to_bytes(4, "little")


def sealed(header, weights, program, change_header=lambda header: None):
    """A file whose checksum matches. `program` may be bytes already."""
    text = program if type(program) is bytes else json.dumps(program).encode()
    end = len(weights) + len(text)
    header = header | {
        "torchwick.program": {"dtype": "U8", "shape": [len(text)], "data_offsets": [len(weights), end]},
        "torchwick.crc32": {"dtype": "U8", "shape": [4], "data_offsets": [end, end + 4]},
    }
    change_header(header)
    start = json.dumps(header).encode()
    start += b" " * (-len(start) % 8)
    return with_checksum(len(start).to_bytes(8, "little") + start + weights + text)
