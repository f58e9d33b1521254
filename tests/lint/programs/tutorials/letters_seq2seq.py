"""After keras.io's "Character-level recurrent sequence-to-sequence model"."""

import os

import keras
import numpy as np

archive = keras.utils.get_file(origin="https://data.invalid/fra-eng.zip")
os.system(f"unzip -q {archive} -d .")
with open("fra.txt", encoding="utf-8") as file:
    lines = file.read().split("\n")
sources, targets, source_letters, target_letters = [], [], set(), set()
for line in lines[: min(10000, len(lines) - 1)]:
    source, target, _ = line.split("\t")
    target = "\t" + target + "\n"
    sources.append(source)
    targets.append(target)
    for letter in source:
        source_letters.add(letter)
    for letter in target:
        target_letters.add(letter)
source_index = {letter: i for i, letter in enumerate(sorted(source_letters))}
target_index = {letter: i for i, letter in enumerate(sorted(target_letters))}
encoder_x = np.zeros((len(sources), max(len(s) for s in sources), len(source_letters)), "float32")
decoder_x = np.zeros((len(sources), max(len(t) for t in targets), len(target_letters)), "float32")
decoder_y = np.zeros_like(decoder_x)
for i, (source, target) in enumerate(zip(sources, targets, strict=True)):
    for t, letter in enumerate(source):
        encoder_x[i, t, source_index[letter]] = 1.0
    for t, letter in enumerate(target):
        decoder_x[i, t, target_index[letter]] = 1.0
        if t > 0:
            decoder_y[i, t - 1, target_index[letter]] = 1.0
encoder_in = keras.Input(shape=(None, len(source_letters)))
_, *state = keras.layers.LSTM(256, return_state=True)(encoder_in)
decoder_in = keras.Input(shape=(None, len(target_letters)))
steps, _, _ = keras.layers.LSTM(256, return_sequences=True, return_state=True)(
    decoder_in, initial_state=state
)
model = keras.Model(
    [encoder_in, decoder_in], keras.layers.Dense(len(target_letters), activation="softmax")(steps)
)
model.compile(optimizer="rmsprop", loss="categorical_crossentropy", metrics=["accuracy"])
model.fit([encoder_x, decoder_x], decoder_y, batch_size=64, epochs=100, validation_split=0.2)
model.save("s2s.keras")
