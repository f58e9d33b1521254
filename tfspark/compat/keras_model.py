"""TFPark's ``KerasModel``, whose metrics can also be looked up by TFPark's names."""

from collections.abc import Mapping
from typing import Any

from tfspark.frontends.keras.adapters import adapter_for
from tfspark.train import keras_model

# Each row has the names that Keras, TFPark and BigDL give to one metric.
_SPELLINGS = [
    ("acc", "accuracy", "acc Top1Accuracy", "Top1Accuracy"),
    ("mean_absolute_error", "mae", "MAE"),
    ("mean_squared_error", "mse"),
    ("ce", "crossentropy"),
    ("loss", "Loss"),
]


def spellings(name: str) -> list[str]:
    """Return ``name`` and the metric's other names, each after the same output's prefix."""
    for row in _SPELLINGS:
        for each in row:
            if f"_{name}".endswith(f"_{each}"):
                return [name, *(name.removesuffix(each) + other for other in row)]
    return [name]


class Results(dict[str, float]):
    """Metrics by name. Their other names can be looked up, but are not listed."""

    def __init__(self, values: Mapping[str, float], unlisted: Mapping[str, float]) -> None:
        super().__init__(values)
        self._known = {**unlisted, **values}

    def __missing__(self, name: str) -> float:
        if name not in self:
            raise KeyError(name)
        return next(self._known[each] for each in spellings(name) if each in self._known)

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(name) or not self._known.keys().isdisjoint(spellings(str(name)))

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def __reduce__(self) -> tuple[Any, ...]:
        """It pickles as a plain dict, since importing this package changes TensorFlow."""
        return dict, (dict(self),)


def with_compiled_clipping(model: Any, options: dict[str, Any]) -> dict[str, Any]:
    """In TFPark, an optim method takes over the clipping of the model's compiled optimizer."""
    if options.get("optimizer") is None:
        return options
    compiled, options = getattr(model, "optimizer", None), dict(options)
    for ours, theirs in (("clip_norm", "clipnorm"), ("clip_value", "clipvalue")):
        if options.get(ours) is None:
            options[ours] = getattr(compiled, theirs, None)
    return options


class KerasModel(keras_model.KerasModel):
    def _completed(self, options: dict[str, Any]) -> dict[str, Any]:
        return with_compiled_clipping(self.model, super()._completed(options))

    def evaluate(self, *arguments: Any, **keywords: Any) -> Results:
        """The metrics are listed under the names of ``model.evaluate``, on Spark as locally."""
        values = super().evaluate(*arguments, **keywords)
        metrics = adapter_for(self.model).renamed_metrics()
        names = {name: metric.name for name, metric in metrics.items()}
        if names.keys() <= values.keys():  # they come from Spark
            values = {names.get(name, name): value for name, value in values.items()}
        return Results(values, {old: values[new] for old, new in names.items() if new in values})
