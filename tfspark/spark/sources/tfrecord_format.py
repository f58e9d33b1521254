"""Reads TFRecord files without TensorFlow.

A record is its length (8 bytes), the length's checksum (4), the content, and its checksum (4).
"""

import gzip
import io
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

import google_crc32c

from tfspark.data.blocks import Block
from tfspark.data.encoding import Reader
from tfspark.data.limits import MOST_RECORD_BYTES, too_large
from tfspark.data.schema import Schema
from tfspark.errors import DataError
from tfspark.storage import Location

_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")
_GZIP = b"\x1f\x8b"


def files_to_blocks(read: Reader, schema: Schema, files: Iterable[Location]) -> Iterable[Block]:
    return read(schema, (record for file in files for record in _records_of_file(file)))


def _records_of_file(file: Location) -> Iterator[bytes]:
    try:
        file.forget_listings()  # Spark reuses this process, and an old size would cut the file
        with file.fs.open(file.path) as stream:
            yield from read_records(stream, file.path)
    except (FileNotFoundError, PermissionError) as error:
        raise DataError(
            f"an executor cannot open the TFRecord file {file.path} ({type(error).__name__}); "
            "put the files where every executor can read them"
        ) from None


def read_records(stream: IO[bytes], name: str) -> Iterator[bytes]:
    source = _decompressed(stream)
    count = 0

    def error(problem: str) -> DataError:
        return DataError(
            f"the TFRecord file {name} is {problem} at its record {count} (counted from 0); "
            "write or copy it again"
        )

    try:
        while header := source.read(_HEADER.size):
            if len(header) < _HEADER.size:
                raise EOFError
            if not _is_header(header):
                if count:
                    raise error("damaged")
                raise DataError(f"{name} is not a TFRecord file, plain, GZIP or ZLIB; leave it out")
            length = _HEADER.unpack(header)[0]
            if length > MOST_RECORD_BYTES:
                raise DataError(
                    f"the TFRecord file {name} is cut short at its record {count} (counted from "
                    f"0), or else that record is too large: {too_large(length)}"
                )
            content, footer = source.read(length), source.read(_FOOTER.size)
            if len(content) < length or len(footer) < _FOOTER.size:
                raise EOFError
            if _FOOTER.unpack(footer)[0] != _checksum(content):
                raise error("damaged")
            yield content
            count += 1
    except EOFError:
        raise error("cut short") from None
    except (gzip.BadGzipFile, zlib.error):
        raise error("damaged") from None


def _decompressed(stream: IO[bytes]) -> Any:
    start = stream.read(_HEADER.size)
    stream.seek(0)
    if _is_header(start):  # a plain file's first length may look like a GZIP or ZLIB header
        return stream
    if start.startswith(_GZIP):
        return gzip.GzipFile(fileobj=stream)
    is_zlib = (
        len(start) > 1 and start[0] & 0x0F == zlib.DEFLATED and not int.from_bytes(start[:2]) % 31
    )
    return io.BufferedReader(_ZlibReader(stream)) if is_zlib else stream


class _ZlibReader(io.RawIOBase):
    """Decompresses a ZLIB stream. The standard library has a file class only for GZIP."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._decompressor = stream, zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            pending = self._decompressor.unused_data or self._decompressor.unconsumed_tail
            compressed = pending or self._stream.read(io.DEFAULT_BUFFER_SIZE)
            if self._decompressor.eof:
                if not compressed:
                    return 0
                self._decompressor = zlib.decompressobj()  # files were joined
            if content := self._decompressor.decompress(compressed, len(buffer)):
                buffer[: len(content)] = content
                return len(content)
            if not compressed:
                raise EOFError


def _is_header(header: bytes) -> bool:
    return len(header) == _HEADER.size and _HEADER.unpack(header)[1] == _checksum(header[:8])


def _checksum(content: bytes) -> int:
    crc = google_crc32c.value(content)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF
