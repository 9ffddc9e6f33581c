"""Gives Python's own operators in a kernel the meaning that Triton's compiler gives them.

The interpreter leaves them to Python, for which any block is true. So `a < n and b < m` would mask by `b` alone.
"""

import ast
import builtins
import functools
import sys
from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.runtime import interpreter

_NAME = "kernelgauge_syntax"  # Of this module in a kernel, which gets all of the interpreter's own names.
setattr(interpreter, _NAME, sys.modules[__name__])


def logical(is_and: bool, *operands: Callable[[], Any]) -> Any:
    """Only a constant can end the evaluation early."""
    tensors = []
    for operand in operands:
        if isinstance(value := operand(), tl.tensor):
            tensors.append(value)
        elif bool(value) != is_and:
            return value
    return functools.reduce(tl.tensor.logical_and if is_and else tl.tensor.logical_or, tensors or [value])


def negated(value: Any) -> Any:
    return value.__not__() if isinstance(value, tl.tensor) else not value


def extreme(name: str, *values: Any, **keywords: Any) -> Any:
    if not any(isinstance(value, tl.tensor) for value in values):
        return getattr(builtins, name)(*values)
    return functools.reduce(functools.partial(getattr(tl, f"{name}imum"), **keywords), values)


def _call(function: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name(_NAME, ast.Load()), function, ast.Load()), list(arguments), [])


class _Transformer(ast.NodeTransformer):
    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        nothing = ast.arguments([], [], None, [], [], None, [])
        operands = [ast.Lambda(nothing, self.visit(value)) for value in node.values]
        return _call("logical", ast.Constant(isinstance(node.op, ast.And)), *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return _call("negated", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id in ("min", "max"):
            return ast.Call(_call("extreme").func, [ast.Constant(node.func.id), *node.args], node.keywords)
        return node

    def visit_For(self, node: ast.For) -> ast.For:
        """The index of a loop is a tensor, which divides as C does. The interpreter makes one of what is assigned."""
        self.generic_visit(node)
        is_range = isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func).split(".")[-1] == "range"
        if is_range and isinstance(node.target, ast.Name):
            node.body.insert(0, ast.Assign([node.target], ast.Name(node.target.id, ast.Load()), lineno=node.lineno))
        return node

    def visit_Module(self, node: ast.Module) -> ast.Module:
        return interpreter.FunctionRewriter.ast_transformer.visit(self.generic_visit(node))


class Rewriter(interpreter.FunctionRewriter):
    ast_transformer = _Transformer()
