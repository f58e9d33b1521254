"""Names a Keras optimizer's variables by what they are for, as an optim method's slots are named.

A checkpoint has them by number, which changes with the number and the order of the weights.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tfspark.frontends.captures import CaptureStore, Owner, is_variable, plain
from tfspark.frontends.keras.optimizers import state_of
from tfspark.graph.variable_store import VariableStore

#: In a slot's name, this follows the name of its weight. State that has no weight begins with it.
SLOT = "/.optimizer/"
#: The end of the name of Keras's slot for ``use_ema``.
AVERAGE = "/model_variables_moving_average"


def slot_names(store: VariableStore) -> dict[str, str]:
    """The name for each optimizer variable in the store's graph, by the name of its op."""
    if not isinstance(store, CaptureStore):
        return {}
    pairs = named_slots(store.owner(), store.name_of)
    return {op: name for variable, name in pairs if (op := store.name_of(variable))}


def named_slots(owner: Owner, name_of: Callable[[Any], str]) -> Iterator[tuple[Any, str]]:
    """Yield each ``tf.Variable`` of the optimizers, with its name. ``name_of`` names a weight.

    Reads private attributes: an optimizer keeps each kind of slot in a list, and knows each
    weight's place in those. A variable that is not found in that way gets a number.
    """
    seen = set()
    for number, optimizer in enumerate(_with_inner(owner.optimizers)):
        attributes, kind = vars(optimizer), type(optimizer).__name__
        places = attributes.get("_trainable_variables_indices") or attributes.get("_index_dict")
        weights = {places.get(optimizer._var_key(w)): w for w in owner.trained} if places else {}
        state, named = state_of(optimizer), []
        own = {id(plain(each)) for each in state}
        for key, value in attributes.items():
            role = f"{kind}/{key.strip('_')}"
            if is_variable(value):
                named.append((value, f"{SLOT}{number}/{role}"))
            elif (
                isinstance(value, list) and key != "_variables" and len(value) == len(places or ())
            ):
                named += [
                    (slot, f"{name_of(plain(weights[place]))}{SLOT}{role}")
                    for place, slot in enumerate(value)
                    if is_variable(slot) and id(plain(slot)) in own and place in weights
                ]
        named += [(each, f"{SLOT}{number}/{kind}/{n}") for n, each in enumerate(state)]
        for variable, name in named:
            if id(plain(variable)) not in seen:
                seen.add(id(plain(variable)))
                yield plain(variable), name


def _with_inner(optimizers: Iterable[Any]) -> Iterator[Any]:
    """A wrapper lists the variables of the optimizers inside it too, so those come first."""
    for optimizer in filter(None, optimizers):
        inner = getattr(optimizer, "inner_optimizer", None)
        yield from _with_inner([inner, *getattr(optimizer, "optimizers", ())])
        yield optimizer
