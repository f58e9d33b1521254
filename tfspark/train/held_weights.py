"""The values of the model's variables on the driver, while the workers train."""

from collections.abc import Iterable, Set

import numpy as np

from tfspark.graph.variable_store import VariableStore
from tfspark.train.state import Values


class HeldWeights:
    """The ``tables`` are too large to copy, so they are borrowed from the model."""

    def __init__(self, store: VariableStore, names: Iterable[str], tables: Set[str]) -> None:
        self._store, names = store, list(names)
        self._tables = [name for name in names if name in tables]
        #: Those from which a launch starts.
        self.values = store.read(name for name in names if name not in tables)
        #: What the model is still to get, even after an error.
        self.unwritten: Values = {}
        self.borrow_tables()

    def borrow_tables(self) -> None:
        """Call this after the user's code has run, since a tensor may now share their memory."""
        for name in self._tables:
            self.values.pop(name, None)  # or the store would have to copy the table
            self.values[name] = self._store.borrow(name)

    def write(self, values: Values) -> None:
        self._store.write({n: value for n, value in values.items() if not self._is_held(n, value)})

    def changes(self, before: Values) -> Values:
        """The model's variables that differ from these values."""
        names = (name for name, value in before.items() if not self._is_held(name, value))
        now = (pair for name in names for pair in self._store.read([name]).items())
        return {name: value for name, value in now if not np.array_equal(value, before[name])}

    def _is_held(self, name: str, value: np.ndarray) -> bool:
        return name in self._tables and self._store.holds(name, value)
