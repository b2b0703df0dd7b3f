"""Contracts for import-linter, whose own can only ban another package whole, and see circles only between packages."""

import ast
import graphlib
import importlib.util
import pathlib

from importlinter import Contract, ContractCheck, fields, output


def dotted_names(tree):
    """What a module imports, and what it reaches by attribute: `import torch` alone gives access to `torch.jit`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.lineno, f"{node.module}.{alias.name}") for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield node.lineno, ast.unparse(node)


class BannedModules(Contract):
    package = fields.StringField()
    banned = fields.SetField(subfield=fields.StringField())

    def check(self, graph, verbose):
        root = pathlib.Path(importlib.util.find_spec(self.package).origin).parent
        uses = [
            f"{path}:{line} uses {name}"
            for path in sorted(root.rglob("*.py"))
            for line, name in dotted_names(ast.parse(path.read_text()))
            if any(f"{name}.".startswith(f"{module}.") for module in self.banned)
        ]
        return ContractCheck(kept=not uses, metadata={"uses": uses})

    def render_broken_contract(self, check):
        for use in check.metadata["uses"]:
            output.print_error(use)


class NoCircles(Contract):
    """Among single files. Imports inside functions, and those that are only for type checkers, count too."""

    def check(self, graph, verbose):
        imports = {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}
        try:
            graphlib.TopologicalSorter(imports).prepare()
        except graphlib.CycleError as error:
            return ContractCheck(kept=False, metadata={"circle": error.args[1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check):
        output.print_error(" <- ".join(check.metadata["circle"]))
