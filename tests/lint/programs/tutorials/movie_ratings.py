"""After keras.io's "Collaborative filtering for movie recommendations"."""

from pathlib import Path
from zipfile import ZipFile

import keras
import numpy as np
import pandas as pd
from keras import layers, ops

zipped = keras.utils.get_file("movies.zip", "https://data.invalid/movies.zip", extract=False)
folder = Path(zipped).parents[0] / "movies"
if not folder.exists():
    with ZipFile(zipped, "r") as archive:
        archive.extractall(path=folder.parent)
df = pd.read_csv(folder / "ratings.csv")
users = {x: i for i, x in enumerate(df["userId"].unique().tolist())}
movies = {x: i for i, x in enumerate(df["movieId"].unique().tolist())}
df["user"], df["movie"] = df["userId"].map(users), df["movieId"].map(movies)
low, high = min(df["rating"]), max(df["rating"])
x = df[["user", "movie"]].values
y = df["rating"].apply(lambda r: (r - low) / (high - low)).values.astype(np.float32)
cut = int(0.9 * df.shape[0])


class Recommender(keras.Model):
    def __init__(self, user_count, movie_count, width, **kwargs):
        super().__init__(**kwargs)
        self.users, self.user_bias = (
            layers.Embedding(user_count, width),
            layers.Embedding(user_count, 1),
        )
        self.movies, self.movie_bias = (
            layers.Embedding(movie_count, width),
            layers.Embedding(movie_count, 1),
        )

    def call(self, pairs):
        match = ops.sum(self.users(pairs[:, 0]) * self.movies(pairs[:, 1]), axis=1, keepdims=True)
        return ops.sigmoid(match + self.user_bias(pairs[:, 0]) + self.movie_bias(pairs[:, 1]))


model = Recommender(len(users), len(movies), 50)
model.compile(loss=keras.losses.BinaryCrossentropy(), optimizer=keras.optimizers.Adam(0.001))
model.fit(x=x[:cut], y=y[:cut], batch_size=64, epochs=5, validation_data=(x[cut:], y[cut:]))
