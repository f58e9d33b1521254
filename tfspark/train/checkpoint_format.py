"""The files of one checkpoint, in a local folder. ``docs/checkpoints.md`` describes the format."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.errors import TrainingError
from tfspark.train.state import TrainingState, Values
from tfspark.training_progress import EvalResult, EvalResults, TrainingProgress

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
WEIGHTS = "weights"
_BUNDLES = WEIGHTS, "optimizer", "best", "preprocessing"
# These fields of ``TrainingProgress`` and ``EvalResult`` are keys of the format, under these names.
_COUNTERS = "steps", "epochs", "epoch_steps", "epoch_loss_sum", "batch_loss", "call_start"
_RESULT = "step", "batch_loss", "epoch_loss", "validation"


class Damaged(Exception):
    """A file is missing, or is not what was written."""


def pointer(prefix: str) -> bytes:
    """Return the content of the file ``checkpoint``, by which TensorFlow finds the weights."""
    return f'model_checkpoint_path: "{prefix}"\n'.encode()


def write(folder: Path, weights: Values, state: TrainingState) -> bytes:
    """Write the data files and return the manifest. Storing that completes the checkpoint."""
    bundles = weights, state.optimizer, state.best, state.preprocessing
    for name, values in zip(_BUNDLES, bundles, strict=True):
        if values:
            _write_bundle(folder / name, values)
    (folder / "checkpoint").write_bytes(pointer(WEIGHTS))
    content = {
        "seed": state.seed,
        "position": _encode_position(state.position),
        "batching": state.batching,
        "best_step": state.best_step,
        "files": {path.name: _file_digest(path) for path in sorted(folder.iterdir())},
    }
    if state.position.optimizer_starts:
        content["optimizer_starts"] = dict(state.position.optimizer_starts)
    if state.preprocessing is not None:
        content |= {"slot_names": dict(state.slot_names), "fingerprint": state.fingerprint}
    if state.id_rules is not None:
        content["id_rules"] = dict(state.id_rules)
    manifest = {"format_version": FORMAT_VERSION, "sha256": _digest(content), "content": content}
    return json.dumps(manifest, indent=1).encode()


def read(folder: Path) -> tuple[Values, TrainingState]:
    version, content = _read_manifest(folder / MANIFEST)
    for name, digest in content["files"].items():
        if not (folder / name).is_file():
            raise Damaged(f"{name} is missing")
        if _file_digest(folder / name) != digest:
            raise Damaged(f"{name} does not match its checksum")
    weights, optimizer, best, preprocessing = (
        _read_bundle(folder / name) if f"{name}.index" in content["files"] else {}
        for name in _BUNDLES
    )
    position = _decode_position(content["position"], content.get("optimizer_starts", {}))
    batching = content["batching"] and tuple(content["batching"])
    return weights, TrainingState(
        content["seed"],
        position,
        optimizer,
        batching,
        best,
        content["best_step"],
        preprocessing=None if version == 1 else preprocessing,
        id_rules=content.get("id_rules"),
        slot_names=content.get("slot_names", {}),
        fingerprint=content.get("fingerprint"),
    )


def _encode_position(position: TrainingProgress) -> dict[str, Any]:
    reviews = [{key: getattr(result, key) for key in _RESULT} for result in position.eval_results]
    return {key: getattr(position, key) for key in _COUNTERS} | {"reviews": reviews}


def _decode_position(saved: dict[str, Any], optimizer_starts: dict[str, int]) -> TrainingProgress:
    results = EvalResults(
        EvalResult(**each | {"validation": tuple(map(tuple, each["validation"]))})
        for each in saved["reviews"]
    )
    counters = {key: saved[key] for key in _COUNTERS}
    return TrainingProgress(**counters, eval_results=results, optimizer_starts=optimizer_starts)


def _read_manifest(path: Path) -> tuple[int, dict[str, Any]]:
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise TrainingError(
                f"the checkpoint has format version {manifest['format_version']}, and this "
                f"tfspark reads up to {FORMAT_VERSION}; upgrade tfspark"
            )
        if _digest(manifest["content"]) == manifest["sha256"]:
            return manifest["format_version"], manifest["content"]
    except (OSError, ValueError, KeyError, TypeError):
        raise Damaged(f"{MANIFEST} cannot be read") from None
    raise Damaged(f"{MANIFEST} does not match its checksum")


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_bundle(prefix: Path, values: Values) -> None:
    with (
        tf.Graph().as_default(),
        tf.Session(config=tf.ConfigProto(device_count={"GPU": 0})) as session,
    ):
        feed = {tf.placeholder(value.dtype): value for value in values.values()}
        save = tf.raw_ops.SaveV2(
            prefix=str(prefix),
            tensor_names=list(values),
            shape_and_slices=[""] * len(values),
            tensors=list(feed),
        )
        try:
            session.run(save, feed)
        except tf.errors.OpError as error:
            raise OSError(_reason(error.message)) from None


def _reason(message: str) -> str:
    """Extract the operating system's reason, which TensorFlow writes as "path; reason"."""
    lines = [line for line in message.splitlines() if "; " in line] or message.splitlines()
    return lines[-1].rpartition("; ")[2].strip()


def _read_bundle(prefix: Path) -> Values:
    # TensorFlow reads a path as a glob pattern, with no way to escape it, so a descriptor stands in
    # for the folder, whose name may have brackets.
    folder = os.open(prefix.parent, os.O_RDONLY)
    try:
        reader = tf.train.load_checkpoint(f"/proc/self/fd/{folder}/{prefix.name}")
        return {
            name: np.asarray(reader.get_tensor(name), dtype.as_numpy_dtype)
            for name, dtype in reader.get_variable_to_dtype_map().items()
        }
    except (tf.errors.OpError, ValueError):
        raise Damaged(f"TensorFlow cannot read {prefix.name}") from None
    finally:
        os.close(folder)
