"""Encrypts a worker's files with AES in counter mode, in which any range can be read by itself."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

KEY_BYTES = 32
_BLOCK_BYTES = 16


class FileCipher:
    """``key`` must serve one folder only, and no byte of a file may be written twice."""

    def __init__(self, key: bytes, path: Path) -> None:
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        self._cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(_BLOCK_BYTES)))
        self._nonce = hashlib.sha256(path.name.encode()).digest()[: _BLOCK_BYTES // 2]

    def apply(self, pieces: Iterable[bytes | memoryview], starts: Iterable[int]) -> Iterator[bytes]:
        """Encrypt or decrypt each piece, which lies at that offset of the file."""
        context = self._cipher.encryptor()
        for piece, start in zip(pieces, starts, strict=True):
            block, skipped = divmod(start, _BLOCK_BYTES)
            context.reset_nonce(self._nonce + block.to_bytes(_BLOCK_BYTES // 2))
            context.update(bytes(skipped))
            yield context.update(piece)
