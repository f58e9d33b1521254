"""Decides which column feeds which input, for training, evaluation, scoring and export alike."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tfspark.data.schema import FieldSpec, Schema

_MOST_SHOWN = 12


class Named(NamedTuple):
    """A column or an input. Messages show its ``label``, and it binds by any of its ``names``."""

    label: str
    names: tuple[str, ...] = ()


def named(*names: str | None) -> Named:
    """A column or an input with these names, of which the first has priority."""
    given = tuple(dict.fromkeys(name for name in names if name is not None))
    return Named(given[0], given)


def named_leaves(tree: Any, key: str | None = None) -> list[Named]:
    """The names of the specs in a schema's tree. A dict's key replaces its spec's own name."""
    if isinstance(tree, FieldSpec):
        return [named(key or tree.name) if key or tree.is_named else Named(tree.name)]
    if isinstance(tree, dict):
        return [leaf for inner, part in tree.items() for leaf in named_leaves(part, str(inner))]
    return [leaf for part in tree for leaf in named_leaves(part)]


def match_names(columns: Sequence[Named], inputs: Sequence[Named]) -> dict[int, int]:
    """The number of the column for each input that shares a name with one.

    As in Spark, case does not matter, unless it tells two names apart.
    """
    pairs: dict[int, int] = {}
    for fold in (str, str.lower):
        for rank in range(max((len(each.names) for each in inputs), default=0)):
            free: dict[str, list[int]] = {}
            for number in sorted(set(range(len(columns))) - set(pairs.values())):
                for name in columns[number].names:
                    free.setdefault(fold(name), []).append(number)
            for number, each in enumerate(inputs):
                found = free.get(fold(each.names[rank]), []) if rank < len(each.names) else []
                if number not in pairs and found and found[0] not in pairs.values():
                    pairs[number] = found.pop(0)
    return pairs


def bind(
    columns: Sequence[Named],
    inputs: Sequence[Named],
    *,
    needed: Collection[int] | None = None,
    is_ordered: bool = True,
) -> dict[int, int]:
    """The number of the column for each input, as far as the columns go.

    Columns bind by name, or else all by position. A mix of the two would be a guess, and raises
    ``ValueError``. Only what has no name at all may keep its position beside names that agree.

    Args:
        needed: The inputs that will be read; by default, all. The others may pair in any way.
        is_ordered: False if the order of ``inputs`` is not one that the user can rely on. Several
            inputs then bind only by name.
    """
    by_name = match_names(columns, inputs)
    by_position = dict(zip(_left(inputs, by_name), _left(columns, by_name.values()), strict=False))

    def is_guess(number: int, column: int) -> bool:
        if not is_ordered and len(inputs) > 1:
            return True
        has_names = bool(inputs[number].names and columns[column].names)
        return bool(by_name) and (has_names or number != column)

    read = {n: column for n, column in by_position.items() if needed is None or n in needed}
    if any(map(is_guess, read, read.values())):
        why = (
            f"{_shown(columns, by_name.values())} bind by name, and the others cannot bind by "
            "position"
            if by_name
            else "no names agree, and their order cannot be relied on"
        )
        raise ValueError(
            f"cannot tell which of the columns {_shown(columns, _left(columns, by_name.values()))} "
            f"feeds which of {_shown(inputs, _left(inputs, by_name))}: {why}; name each column as "
            "the model names its input or output, or give them as a dict with those names as keys"
        )
    return dict(sorted({**by_name, **by_position}.items()))


def _shown(everything: Sequence[Named], numbers: Iterable[int]) -> str:
    labels = [repr(everything[number].label) for number in numbers]
    return f"[{', '.join(labels[:_MOST_SHOWN])}{', ...' if len(labels) > _MOST_SHOWN else ''}]"


def _left(everything: Sequence[Named], taken: Iterable[int]) -> list[int]:
    return sorted(set(range(len(everything))).difference(taken))


@dataclass(frozen=True)
class ModelInputs:
    """How a model reads the fields of a schema. Fields are given by their numbers."""

    features: Sequence[int]  # the fields that a prediction reads
    names: Mapping[int, Sequence[str]] = field(default_factory=dict)  # the model's names by field
    is_ordered: bool = True  # see ``bind``

    @classmethod
    def of(cls, schema: Schema) -> ModelInputs:
        """Without a model to ask: in a tuple, the first part is the features."""
        features = schema.tree[:1] if isinstance(schema.tree, tuple) else schema.tree
        return cls(range(len(Schema(features).specs)))
