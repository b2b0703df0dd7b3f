"""An import-linter contract that bans parts of another package, which its own contracts can only ban whole."""

import ast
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
