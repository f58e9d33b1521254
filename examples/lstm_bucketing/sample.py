"""Loads the model and vocabulary that train.py saved, and prints sentences. It needs no Spark."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # before TensorFlow is imported

import numpy as np
import tensorflow.compat.v1 as tf
from corpus import END, LONGEST, UNKNOWN, Vocabulary
from language_model import next_word_logits

TEMPERATURE = 0.7


def sample(folder: Path, count: int, seed: int) -> list[str]:
    vocabulary, random = Vocabulary.load(folder), np.random.default_rng(seed)
    with tf.Graph().as_default(), tf.Session() as session:
        tokens = tf.placeholder(tf.int32, [None, None])
        logits = next_word_logits(tokens, len(vocabulary.words))[0, -1]
        tf.train.Saver().restore(session, str(folder / "model"))
        sentences = []
        for _ in range(count):
            ids = [END]
            while len(ids) <= LONGEST:
                scores = session.run(logits, {tokens: [ids]}) / TEMPERATURE
                scores[[UNKNOWN] if len(ids) > 1 else [UNKNOWN, END]] = -np.inf
                word = int(np.argmax(scores + random.gumbel(size=len(scores))))
                if word == END:
                    break
                ids.append(word)
            sentences.append(" ".join(vocabulary.words[word] for word in ids[1:]))
    return sentences


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-dir", type=Path, default=Path("logs/lstm"), metavar="DIR")
    parser.add_argument("--count", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not (args.model_dir / "vocabulary.json").is_file():
        parser.exit(2, f"error: {args.model_dir} holds no model; run train.py first\n")
    print(*sample(args.model_dir, args.count, args.seed), sep="\n")


if __name__ == "__main__":
    main()
