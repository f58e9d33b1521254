"""Loads the op libraries that a graph needs, such as tensorflow-text's, in another process.

The driver records on each custom op the Python module that loads its library. The record is an
attribute of the node, so it is kept wherever the graph is sent or saved.
"""

from __future__ import annotations

import importlib
import socket
import sys
from types import ModuleType
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.framework import op_def_registry

from tfspark.errors import ClusterError
from tfspark.graph.graph_defs import reachable_nodes

_MODULE = "_tfspark_op_library"


def record(graph_def: tf.GraphDef) -> None:
    """Record which module loads each of the graph's custom ops."""
    libraries = [module for module in _modules().values() if _is_op_library(module)]
    loaders: dict[ModuleType, str] = {}
    for node in reachable_nodes(graph_def) if libraries else ():
        for library in (each for each in libraries if _defines(each, node.op)):
            if library not in loaders:
                loaders[library] = _loader_of(library)
            node.attr[_MODULE].s = loaders[library].encode()


def record_anew(graph_def: tf.GraphDef) -> None:
    """Replace the records of a saved graph, which could name any module."""
    for node in reachable_nodes(graph_def):
        node.attr.pop(_MODULE, None)
    record(graph_def)


def is_custom(node: tf.NodeDef) -> bool:
    """Whether ``record`` found the node's op in a library."""
    return _MODULE in node.attr


def load(graph_def: tf.GraphDef) -> None:
    """Import the modules that ``record`` found, for the ops that this process does not have."""
    functions = {function.signature.name for function in graph_def.library.function}
    for node in reachable_nodes(graph_def):
        if node.op in functions or definition(node.op) is not None:
            continue
        problem = (
            f"the model uses the op {node.op!r}, which {sys.executable} on "
            f"{socket.gethostname()} does not have"
        )
        if module := node.attr[_MODULE].s.decode() if _MODULE in node.attr else "":
            try:
                importlib.import_module(module)
            except (ImportError, tf.errors.NotFoundError) as error:
                raise ClusterError(
                    f"{problem} ({error!s:.200}); install {module.partition('.')[0]} there, or "
                    "point PYSPARK_PYTHON at an environment that has it"
                ) from None
        if definition(node.op) is None:
            raise ClusterError(
                f"{problem}; import the package that defines it on the driver, and install the "
                "same version on the executors. For an op of your own, keep the result of "
                "tf.load_op_library in a global of a module that they can import"
            )


def _defines(library: ModuleType, op: str) -> bool:
    wrapper = vars(library).get(op.replace(">", ""))  # ``TFText>Name`` is ``TFTextName`` here
    return getattr(wrapper, "__module__", None) == library.__name__


def _loader_of(library: ModuleType) -> str:
    """Name a module that has the library or one of its ops in a global, or return ''."""
    own = {id(library)} | {
        id(value)
        for value in vars(library).values()
        if type(value).__name__ == "function" and value.__module__ == library.__name__
    }
    holders = (
        name
        for name, module in _modules().items()
        if name != "__main__"
        and not _is_op_library(module)
        and not own.isdisjoint(map(id, list(vars(module).values())))
    )
    return next(holders, "")


def _modules() -> dict[str, ModuleType]:
    return {name: each for name, each in sys.modules.copy().items() if type(each) is ModuleType}


def _is_op_library(module: ModuleType) -> bool:
    """Reads a private attribute, the only record that ``tf.load_op_library`` leaves."""
    return "_IS_TENSORFLOW_PLUGIN" in vars(module)


def definition(op: str) -> Any:
    """Uses a private TensorFlow API: no public one looks up an op's definition."""
    return op_def_registry.get(op)
