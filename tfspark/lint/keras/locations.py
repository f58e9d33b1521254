"""Finds the lines on which the user made a layer or a loss, and compiled a model.

Keras keeps no record of them. Under ``shape-lint``, hooks note each line as the script runs. For
``check_shapes`` the objects exist already, so the callers' source is searched.
"""

import ast
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from tfspark.lint.edits import last_name, scope_at, syntax_tree
from tfspark.lint.graph.frames import calling_line, is_own_file, python_frames, stack, summary
from tfspark.lint.patching import wrap
from tfspark.tracebacks import SourceLine, user_line

_made_at: WeakKeyDictionary[Any, SourceLine] = WeakKeyDictionary()
compiled_at: dict[Any, SourceLine] = {}

_POSITIONAL = {"Dense": ("units", "activation"), "Activation": ("activation",)}


def note_lines(keras: ModuleType) -> None:
    """Notes, from now on, where the user makes each layer and loss and compiles each model."""
    kinds = (keras.layers.Layer, keras.losses.Loss)

    def construct(original: Any, made: Any, /, *args: Any, **kwargs: Any) -> None:
        original(made, *args, **kwargs)
        for frame in python_frames():
            owner = frame.f_locals.get("self")
            if owner is not made and (line := user_line([summary(frame)])):
                _made_at[made] = line
                return
            if owner is not made and isinstance(owner, kinds):
                return  # Keras made it, as a part of something else

    def compile_model(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> None:
        if line := calling_line():
            compiled_at[model] = line
        original(model, *args, **kwargs)

    for kind in kinds:
        wrap(kind, "__init__", construct)
    # Keras loads a model uncompiled if its ``compile`` is not that of the class that defines it.
    owner = next(base for base in keras.Model.__mro__ if "compile" in vars(base))
    wrap(owner, "compile", compile_model)


def running_layer_line() -> SourceLine | None:
    """Returns the line that made the layer now running, unless the user's code runs inside it."""
    for frame in python_frames():
        if user_line([summary(frame)]) or "__autograph_generated" in frame.f_code.co_filename:
            return None
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "__call__" else None
        if hasattr(owner, "trainable") and owner in _made_at:
            return _made_at[owner]
    return None


class Locator:
    """Answers for the code that is on the stack when the locator is made."""

    def __init__(self) -> None:
        lines = [line for frame in stack() if (line := user_line([frame]))]
        self.callers = lines[:1] + [line for line in lines[1:] if is_own_file(line.path)]
        self._found: dict[int, SourceLine | None] = {}  # by the id of a layer or a loss

    def of_compile(self, model: Any) -> SourceLine | None:
        return compiled_at.get(model) or self._search("compile", lambda call: True)

    def of_object(self, made: Any) -> SourceLine | None:
        """Returns the line of a layer's or a loss's constructor."""
        if _made_at:  # the hooks are in place, so Keras itself made what they have not seen
            return _made_at.get(made)
        if id(made) not in self._found:
            self._found[id(made)] = self._search(type(made).__name__, partial(_agrees, made=made))
        return self._found[id(made)]

    def _search(self, name: str, fits: Callable[[ast.Call], bool]) -> SourceLine | None:
        """Returns the last fitting call before a caller's line, or else a file's only one."""
        for caller in self.callers:
            tree = syntax_tree(caller.filename)
            calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
            lines = sorted({c.lineno for c in calls if last_name(c.func) == name and fits(c)})
            scope = scope_at(tree, caller.line)
            before = [n for n in lines if n <= caller.line and scope_at(tree, n) is scope]
            if before or len(lines) == 1:
                return SourceLine(caller.filename, (before or lines)[-1])
        return None


def _agrees(call: ast.Call, made: Any) -> bool:
    """Returns whether the literal arguments of a call are those that an object has."""
    given = dict(zip(_POSITIONAL.get(type(made).__name__, ()), call.args, strict=False))
    given |= {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    for name, node in given.items():
        own = getattr(made, name, None)
        own = getattr(own, "__name__", own)  # an activation is a function
        is_literal = isinstance(node, ast.Constant) and isinstance(own, str | int)
        if is_literal and ast.literal_eval(node) not in (own, None):
            return False
    return True
