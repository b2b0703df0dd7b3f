"""Programs from outside the usual models, beside eager and `torch.compile`, on one thread."""

import argparse
import functools
import importlib
import inspect
import statistics
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from processes import alternating, seconds_per_call
from reporting import duration, report, table
from torch import nn

import torchwick

SECONDS = 1.0


def fourier_features():
    bands, head = 2.0 ** torch.arange(8), nn.Linear(48, 64)

    def encode(points):
        phases = (points[..., None] * bands).flatten(-2)
        return F.elu(head(torch.cat([phases.sin(), phases.cos()], -1)))

    return encode, (torch.rand(16384, 3),)


def orbits_in_float64():
    def accelerations(places, masses):
        gaps = places - places[:, None]
        return (gaps * (masses * (gaps.square().sum(-1) + 1e-3).pow(-1.5))[..., None]).sum(1)

    return accelerations, (torch.randn(768, 3).double(), torch.rand(768).double())


def image_pyramid():
    def details(image):
        padded = F.pad(image, (8, 8, 8, 8), "reflect")
        coarse = F.interpolate(padded, scale_factor=0.5, mode="bilinear", antialias=True)
        return (padded - F.interpolate(coarse, scale_factor=2, mode="bicubic")).abs().pow(0.45)

    return details, (torch.rand(2, 3, 368, 368),)


def optical_flow():
    def error(first, second, grid):
        return (F.grid_sample(second, grid, align_corners=False) - first).abs().mean(1)

    return error, (*torch.rand(2, 2, 16, 128, 128), torch.rand(2, 128, 128, 2) * 2 - 1)


def spectrogram():
    window = torch.hann_window(512)
    return lambda sound: torch.stft(sound, 512, window=window, return_complex=True).abs().log1p(), (
        torch.randn(8, 48000),
    )


def message_passing():
    update = nn.Linear(64, 32)

    def layer(nodes, sources, targets):
        targets = targets[:, None].expand(-1, 32)
        pooled = [torch.zeros_like(nodes).scatter_reduce(0, targets, nodes[sources], how) for how in ("mean", "amax")]
        return update(torch.cat(pooled, 1)).relu()

    return layer, (torch.randn(5000, 32), *torch.randint(5000, (2, 60000)))


def nearest_centres():
    def assign(points, centres):
        return torch.cat([torch.cdist(chunk, centres).amin(1) for chunk in points.split(1024)])

    return assign, (torch.randn(8192, 32), torch.randn(1024, 32))


def gru():
    layer = nn.GRU(64, 128)
    return lambda x: layer(x)[0], (torch.randn(200, 4, 64),)


def lstm():
    layer = nn.LSTM(64, 128, 2)
    return lambda x: layer(x)[0], (torch.randn(200, 4, 64),)


def power_iteration():
    def leading(matrix, vector):
        change = vector.norm()
        while change > 1e-4:
            new = F.normalize(matrix @ vector, dim=0)
            change, vector = (new - vector).norm(), new
        return vector

    return leading, (torch.rand(200, 200).pow(30) + torch.eye(200) * 20, torch.rand(200))


PROGRAMS = [fourier_features, orbits_in_float64, image_pyramid, optical_flow, spectrogram, message_passing]
PROGRAMS += [nearest_centres, gru, lstm, power_iteration]


def builders_in(path):
    sys.path.append(str(path.parent))
    module = importlib.import_module(path.stem)
    functions = inspect.getmembers(module, inspect.isfunction)
    return {name: each for name, each in functions if each.__module__ == path.stem and not name.startswith("_")}


def seeded(run):
    torch.manual_seed(0)
    return run()


def measure(builder):
    torch.manual_seed(0)
    torch.set_grad_enabled(builder.__name__.startswith(("train_", "grad_")))
    function, args = builder()
    runs = [functools.partial(each, *args) for each in (function, torch.compile(function), torchwick.compile(function))]
    torch.testing.assert_close(seeded(runs[2]), seeded(runs[0]), atol=1e-2, rtol=1e-3)
    for run in runs:
        seconds_per_call(run, calls=3)
    return alternating(runs, max(5, int(SECONDS / sum(map(seconds_per_call, runs)))))


def main():
    builders = {builder.__name__: builder for builder in PROGRAMS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", nargs="+", metavar="PROGRAM", help="all by default")
    parser.add_argument("--file", type=Path, help="time the functions of this file instead, each like ours")
    options = parser.parse_args()
    if options.file:
        builders = builders_in(options.file)
    torch.set_num_threads(1)
    if unknown := set(options.programs or ()) - builders.keys():
        parser.error(f"no such program: {', '.join(sorted(unknown))}. There are {', '.join(builders)}.")
    times = {name.replace("_", " "): measure(builders[name]) for name in options.programs or builders}
    gains = {name: [other / ours for other in others] for name, (*others, ours) in times.items()}
    rows = [[name, *map(duration, times[name]), *(f"{gain:.2f}x" for gain in gains[name])] for name in times]
    header = ["Program", "eager", "torch.compile", "torchwick", "Over eager", "Over `torch.compile`"]
    means = map(statistics.geometric_mean, zip(*gains.values()))
    report("assorted", table(header, rows), "The geometric means are **{:.2f}x** and **{:.2f}x**.".format(*means))


if __name__ == "__main__":
    main()
