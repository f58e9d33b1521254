"""A click model: 13 numbers and 26 ids, each with a table of 100,000 x 16, under Adagrad."""

import numpy as np

RECORDS, BATCH = 204_800, 1024
CONTENDERS = ("TFOptimizer", "KerasModel", "KerasEstimator", "PyTorch", "Keras")
PARTS = ("reading", "scoring", "partitions")
NUMBERS, IDS = [f"n{n}" for n in range(13)], [f"c{n}" for n in range(26)]
FEATURES, ADAPTED = NUMBERS + IDS, []
TABLE_ROWS, WIDTH, HIDDEN, RATE = 100_000, 16, (256, 128), 0.05


def columns(random, count):
    """Ids follow Zipf's law, and the first four decide the label with the first number."""
    table = {name: random.standard_normal(count, np.float32) for name in NUMBERS}
    for name in IDS:
        table[name] = (random.zipf(1.1, count) % TABLE_ROWS * 7919 % TABLE_ROWS).astype(np.int32)
    appeal = np.random.default_rng(0).standard_normal((4, TABLE_ROWS)) / 2
    logits = table["n0"] - 1 + sum(own[table[name]] for own, name in zip(appeal, IDS, strict=False))
    return table | {"label": (random.logistic(size=count) < logits).astype(np.float32)}


def keras_model(lookups):
    import keras

    inputs = [keras.Input((1,), name=name) for name in NUMBERS]
    parts = list(inputs)
    for name in IDS:
        inputs.append(keras.Input((), dtype="string" if lookups else "int32", name=name))
        ids = lookups[name](inputs[-1]) if lookups else inputs[-1]
        parts.append(keras.layers.Embedding(TABLE_ROWS, WIDTH)(ids))
    hidden = keras.layers.concatenate(parts)
    for units in HIDDEN:
        hidden = keras.layers.Dense(units, "relu")(hidden)
    return keras.Model(inputs, keras.layers.Dense(1)(hidden)), keras.optimizers.Adagrad(RATE)


def torch_model():
    """One table holds all 26, and has sparse gradients."""
    import torch
    from torch import nn

    class Clicks(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("firsts", TABLE_ROWS * torch.arange(len(IDS), dtype=torch.int32))
            rows = torch.empty(len(IDS) * TABLE_ROWS, WIDTH).uniform_(-0.05, 0.05)
            self.table = nn.Embedding.from_pretrained(rows, freeze=False, sparse=True)
            sizes = (len(NUMBERS) + len(IDS) * WIDTH, *HIDDEN)
            self.hidden = nn.ModuleList(map(nn.Linear, sizes, sizes[1:]))
            self.out = nn.Linear(sizes[-1], 1)

        def forward(self, numbers, ids):
            hidden = torch.cat([numbers, self.table(ids + self.firsts).flatten(1)], 1)
            for layer in self.hidden:
                hidden = layer(hidden).relu()
            return self.out(hidden)

    return Clicks(), lambda own: torch.optim.Adagrad(own, RATE, initial_accumulator_value=0.1)


def torch_batches(table, is_training):
    numbers, ids = (np.stack([table[n].to_numpy() for n in own], 1) for own in (NUMBERS, IDS))
    return lambda rows: (numbers[rows], ids[rows])
