"""Trains a language model on batches of sentences of like length, saves it, and samples from it."""

from __future__ import annotations

import argparse
import math
import os
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # before TensorFlow is imported

import corpus
import tensorflow.compat.v1 as tf
from language_model import masked_loss
from sample import sample

from tfspark import Adam, Loss, MaxEpoch, TFDataset, TFOptimizer, init_nncontext

WORDS = 2000
BOUNDARIES = [8, 14, 20, 28, 38, 52]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="default: Python's language reference"
    )
    parser.add_argument("--model-dir", type=Path, default=Path("logs/lstm"), metavar="DIR")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--workers", type=int, help="default: one for each task slot")
    parser.add_argument("--no-buckets", action="store_true", help="batch sentences of any length")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")
    try:
        sentences = corpus.sentences(args.text)
        args.model_dir.mkdir(parents=True, exist_ok=True)
    except (OSError, UnicodeDecodeError) as error:
        parser.exit(2, f"error: {error}\n")
    if len(sentences) < 10:
        parser.exit(2, f"error: {args.text} has {len(sentences)} sentences; it needs at least 10\n")
    training = [sentence for number, sentence in enumerate(sentences) if number % 10]
    vocabulary = corpus.Vocabulary.of(training, WORDS)

    sc = init_nncontext("LSTM language model")
    rdd, val_rdd = (
        sc.parallelize([{"tokens": vocabulary.encode(sentence)} for sentence in part])
        for part in (training, sentences[::10])
    )
    dataset = TFDataset.from_rdd(
        rdd,
        names=["tokens"],
        shapes=[[None]],
        types=[tf.int32],
        batch_size=32,
        val_rdd=val_rdd,
        seed=0,
        bucket_by=None if args.no_buckets else "tokens",
        bucket_boundaries=None if args.no_buckets else BOUNDARIES,
    )
    (tokens,) = dataset.tensors
    tf.set_random_seed(0)
    loss = masked_loss(tokens, dataset.ragged("tokens").row_lengths(), len(vocabulary.words))
    saver = tf.train.Saver()
    optimizer = TFOptimizer(
        loss, Adam(5e-3), val_method=Loss(), clip_norm=5.0, num_workers=args.workers
    )
    history = optimizer.optimize(MaxEpoch(args.epochs))
    saver.save(optimizer.sess, str(args.model_dir / "model"), write_meta_graph=False)
    vocabulary.save(args.model_dir)

    print(f"perplexity on held-out sentences: {math.exp(history.epochs[-1]['Loss']):.1f}")
    print(*sample(args.model_dir, count=3, seed=0), sep="\n")


if __name__ == "__main__":
    main()
