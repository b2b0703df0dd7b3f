"""A program's tensors and its tree of modules. Tensors that share memory go on sharing it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from torchwick.exporting.saving import container
from torchwick.exporting.saving.reading import LARGEST_SIZE, field, names, need, pick, shown, size, sizes
from torchwick.host import torch_private
from torchwick.ir.types import TensorType
from torchwick.runtime.program import tables_of

DEEPEST_MODULE = 64


class TensorTable:
    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}
        self.tensors: list[torch.Tensor] = []
        self._names: list[str] = []

    def number(self, tensor: torch.Tensor, name: str = "") -> int:
        if id(tensor) not in self._numbers:
            is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
            is_plain = is_plain and tensor.is_cpu and not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
            need(is_plain, f"`{name or 'a constant'}` is not a plain dense tensor on the CPU")
            self._numbers[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
            self._names.append(name)
        return self._numbers[id(tensor)]

    def encoded(self) -> tuple[list[Any], dict[str, torch.Tensor]]:
        """The table, and the blocks of memory that it refers to, by name."""
        table: list[Any] = [None] * len(self.tensors)
        stored: dict[str, torch.Tensor] = {}
        starts = list(map(torch_private.read_only_address, self.tensors))
        for group, start, stop in sorted(self._overlapping(starts), key=lambda found: min(found[0])):
            whole = next((n for n in group if _fills(self.tensors[n], stop - start)), group[0])
            lowest = self.tensors[whole].detach()
            key = self._names[whole]
            while not key or key in stored or key in ("__metadata__", container.PROGRAM, container.CHECKSUM):
                key += f"constant.{min(group)}"
            stored[key] = _in_memory_order(lowest, stop - start)
            for number in group:
                tensor = self.tensors[number]
                offset, rest = divmod(starts[number] - start, tensor.itemsize)
                need(tensor.dtype == lowest.dtype and not rest, f"`{key}` shares memory with a tensor of another dtype")
                table[number] = {
                    "data": key,
                    "shape": list(tensor.shape),
                    "strides": list(tensor.stride()),
                    "offset": offset,
                    "parameter": isinstance(tensor, torch.nn.Parameter),
                    "requires_grad": tensor.requires_grad,
                }
        return table, stored

    def _overlapping(self, starts: list[int]) -> Iterator[tuple[list[int], int, int]]:
        """Groups of tensors, the lowest first, each with the addresses that it covers."""
        group = list[int]()
        stop = 0
        for number in sorted(range(len(starts)), key=lambda number: (starts[number], -self.tensors[number].numel())):
            start = starts[number]
            tensor = self.tensors[number]
            if not tensor.numel():
                yield [number], start, start
                continue
            if group and start >= stop:
                yield group, starts[group[0]], stop
                group = []
            group.append(number)
            stop = max(stop, start + TensorType.of(tensor).span * tensor.itemsize)
        if group:
            yield group, starts[group[0]], stop


def _fills(tensor: torch.Tensor, count: int) -> bool:
    """Whether its elements take so many bytes, without a gap or a repeat."""
    return tensor.nbytes == count and TensorType.of(tensor).is_dense


def _in_memory_order(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """So many bytes from its start, as a contiguous view. Other readers see its sizes if it fills them."""
    if not _fills(tensor, count):
        return tensor.as_strided([count // tensor.itemsize], [1])
    return tensor if tensor.is_contiguous() else tensor.permute(TensorType.of(tensor).order)


def decoded_tensors(table: list[Any], stored: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    for entry in table:
        key = field(entry, "data", str)
        shape = sizes(entry, "shape")
        strides = sizes(entry, "strides")
        need(key in stored, f"it lacks the data of {shown(key)}")
        type = TensorType(stored[key].dtype, shape, strides, size(entry.get("offset")))
        fits = len(shape) == len(strides) and type.offset + type.span <= stored[key].numel()
        need(fits and type.numel <= LARGEST_SIZE, f"a view of {shown(key)} reaches outside it")
        tensor = stored[key].as_strided(shape, strides, type.offset).detach()
        requires_grad = field(entry, "requires_grad", bool)
        is_parameter = field(entry, "parameter", bool)
        tensors.append(
            torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)
        )
    return tensors


def encoded_modules(root: torch.nn.Module, table: TensorTable) -> list[Any]:
    records: list[Any] = []

    def add(module: torch.nn.Module, place: dict[str, Any], prefix: str) -> None:
        number = len(records)
        parameters, buffers, children = tables_of(module)
        record = place | {
            "training": module.training,
            "transient": sorted(torch_private.transient_buffer_names(module)),
        }
        for key, members in (("parameters", parameters), ("buffers", buffers)):
            record[key] = {name: None if t is None else table.number(t, prefix + name) for name, t in members.items()}
        records.append(record)
        for name, child in children.items():
            add(child, {"parent": number, "name": name}, f"{prefix}{name}.")

    add(root, {}, "")
    return records


def decoded_modules(records: list[Any], tensors: list[torch.Tensor]) -> torch.nn.Module:
    modules: list[tuple[torch.nn.Module, int]] = []
    for record in records:
        module = torch.nn.Module()
        depth = 0
        module.training = field(record, "training", bool)
        torch_private.transient_buffer_names(module).update(names(record, "transient"))
        for kind, key in enumerate(("parameters", "buffers")):
            for name, number in field(record, key, dict).items():
                tensor = None if number is None else pick(tensors, number)
                need(kind or isinstance(tensor, torch.nn.Parameter | None), f"{shown(name)} is not a parameter")
                _add_member(module, kind, name, tensor)
        if modules:
            parent, depth = pick(modules, record.get("parent"))
            need(depth < DEEPEST_MODULE, f"its modules nest more than {DEEPEST_MODULE} deep")
            _add_member(parent, 2, field(record, "name", str), module)
        modules.append((module, depth + bool(modules)))
    return pick(modules, 0)[0]


def _add_member(module: torch.nn.Module, kind: int, name: str, member: Any) -> None:
    is_new = not any(name in table for table in tables_of(module))
    need(is_new and name and "." not in name, f"a module cannot have a member named {shown(name)}")
    tables_of(module)[kind][name] = member
