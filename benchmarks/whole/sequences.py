"""An LSTM that classifies sequences of 8 to 63 tokens, under Adam."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

RECORDS, BATCH = 10_240, 256
CONTENDERS, PARTS = ("TFOptimizer", "KerasModel", "KerasEstimator", "PyTorch"), ()
FEATURES, ADAPTED = ["tokens"], []
TOKENS, WIDTH, UNITS, RATE = 5000, 32, 64, 0.003


def columns(random, count):
    """The label says whether odd tokens are the commoner. Token 0 is padding."""
    lengths = random.integers(8, 64, count)
    ends = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    tokens = (1 + random.zipf(1.3, ends[-1]) % (TOKENS - 1)).astype(np.int32)
    odd = np.add.reduceat(tokens % 2, ends[:-1]) / lengths
    labels = (odd > np.median(odd)).astype(np.float32)
    return {"tokens": pa.ListArray.from_arrays(ends, tokens), "label": labels}


def keras_model(lookups):
    import keras

    tokens = keras.Input((None,), dtype="int32", name="tokens")
    vectors = keras.layers.Embedding(TOKENS, WIDTH, mask_zero=True)(tokens)
    logits = keras.layers.Dense(1)(keras.layers.LSTM(UNITS)(vectors))
    return keras.Model(tokens, logits), keras.optimizers.Adam(RATE)


def torch_model():
    import torch
    from torch import nn

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(TOKENS, WIDTH)
            nn.init.uniform_(self.table.weight, -0.05, 0.05)
            self.lstm, self.out = nn.LSTM(WIDTH, UNITS, batch_first=True), nn.Linear(UNITS, 1)

        def forward(self, tokens, lengths):
            states, _ = self.lstm(self.table(tokens))  # faster on a CPU than packed sequences
            return self.out(states[torch.arange(len(tokens)), lengths - 1])

    return Classifier(), lambda own: torch.optim.Adam(own, RATE)


def torch_batches(table, is_training):
    lengths = pc.list_value_length(table["tokens"]).to_numpy().astype(np.int64)
    padded = np.zeros((len(lengths), lengths.max()), np.int32)
    padded[np.arange(lengths.max()) < lengths[:, None]] = pc.list_flatten(table["tokens"])
    return lambda rows: (padded[rows, : lengths[rows].max()], lengths[rows])
