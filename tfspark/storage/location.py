"""``Location``: the same few operations on a file or a folder of any file system."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from tfspark.storage.error_text import reason, shown
from tfspark.storage.uploads import DRAFT, REPLACED, move_in, upload

# These have no folders, and show an uploaded file whole or not at all.
_OBJECT_STORES = {"s3", "gs", "abfs", "memory"}


@dataclass(frozen=True, order=True)
class Location:
    """A file or a folder. Names are never read as patterns, and listings are never cached."""

    path: str  #: as the file system spells it
    fs: Any = field(compare=False)
    url: str = field(compare=False)  #: as the user spelled it

    def __str__(self) -> str:
        return shown(self.url)

    def __truediv__(self, name: str) -> Location:
        path = f"{self.path.rstrip('/')}/{name}"
        url = name if self.url == "." else posixpath.join(self.url, name)
        return replace(self, path=path, url=url)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Location:
        url = self.url.rstrip("/").removesuffix(self.name)
        return replace(self, path=posixpath.dirname(self.path), url=url)

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    def exists(self) -> bool:
        return self.kind() is not None

    def is_folder(self) -> bool:
        return self.kind() == "directory"

    def children(self) -> list[Location]:
        """List a folder. What is missing, or is a file, has no children."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), self.access():
            paths = {path.rstrip("/") for path in self.fs.ls(self.path, detail=False)}
            return [
                self / posixpath.basename(path) for path in sorted(paths - {self.path.rstrip("/")})
            ]
        return []

    def read_bytes(self) -> bytes:
        with self.access():
            return self.fs.cat_file(self.path)

    def read_tail(self, size: int) -> bytes:
        with self.access():
            return self.fs.cat_file(self.path, start=-size)

    def write_bytes(self, content: bytes) -> None:
        """Write a file into a folder that exists. The file appears whole, or not at all."""
        if self.is_object_store:
            with self.access():
                self.fs.pipe_file(self.path, content)
            return
        partial = self.parent / f".{uuid.uuid4().hex}.partial"
        with self.access():
            self.fs.pipe_file(partial.path, content)
        if self.is_local:
            sync(partial.path)
        move_in(self.parent, {self.name: partial})
        if self.is_local:
            sync(self.parent.path)

    def forget_listings(self) -> None:
        """fsspec keeps names and sizes for as long as the process lives."""
        self.fs.invalidate_cache()
        self.fs.dircache.clear()  # which the call above leaves to each file system

    def make_folder(self) -> None:
        if not self.is_object_store:  # where ``makedirs`` would create a mistyped bucket
            with self.access():
                self.fs.makedirs(self.path, exist_ok=True)

    def probe(self) -> None:
        """Make this folder, and fail if it takes no file."""
        self.make_folder()
        probe = replace(self, path=f"{self.path}/.writable-{uuid.uuid4().hex}")
        probe.touch()
        probe.remove_file()

    def touch(self) -> None:
        with self.access():
            self.fs.pipe_file(self.path, b"")

    def remove_file(self) -> None:
        with self.access():
            try:
                self.fs.rm_file(self.path)
            except NotImplementedError:  # DBFS has only ``rm``, which there takes no pattern
                self.fs.rm(self.path)

    def remove_folder(self) -> None:
        """File by file, since ``rm`` would read brackets in the path as a pattern."""
        for child in self.children():
            child.remove_folder() if child.is_folder() else child.remove_file()
        if self.is_object_store and not getattr(self.fs, "marks_folders", False):
            return
        if self.exists():
            with self.access():
                self.fs.rmdir(self.path)
        if self.exists():  # some file systems' ``rmdir`` does nothing
            self.remove_file()

    @contextlib.contextmanager
    def reading(self, parts: str | None = None) -> Iterator[str]:
        """Yield a local path with this content: the path itself, or that of a ``copy``."""
        with contextlib.nullcontext(self.path) if self.is_local else self.copy(parts) as path:
            yield path

    @contextlib.contextmanager
    def copy(self, parts: str | None = None) -> Iterator[str]:
        """Yield a temporary copy of this file or folder, and of its ``parts``.

        Those are the files beside it whose names match that regular expression.
        """
        siblings = self.parent.children() if parts and self.name else []
        sources = [each for each in siblings if parts and re.fullmatch(parts, each.name)]
        kind = self.kind()
        if kind is None and not sources:
            raise FileNotFoundError(f"{self} does not exist; check the path")
        with tempfile.TemporaryDirectory(prefix="tfspark-") as staging:

            def local(source: Location) -> Path:
                # TensorFlow reads the path of a folder or a prefix as a pattern.
                name = source.name if kind == "file" else re.sub(r"[\[\]*?\\]", "_", source.name)
                return Path(staging, name or "model")

            for source in [*sources, self] if kind else sources:
                source._download(local(source))
            yield f"{local(self)}{'' if self.name else '/'}"

    @contextlib.contextmanager
    def writing(self) -> Iterator[str]:
        """Yield a local path to write to. For a URL, what is at and beside it is then uploaded."""
        if self.is_local:
            self.parent.make_folder()
            yield self.path
            return
        with tempfile.TemporaryDirectory(prefix="tfspark-") as staging:
            yield os.path.join(staging, self.name)
            if Path(staging, self.name).is_dir():
                upload(self, Path(staging, self.name))
            else:
                upload(self.parent, Path(staging))

    @contextlib.contextmanager
    def replacing(self) -> Iterator[str]:
        """As ``writing``, but a local file too is kept until the new one is whole."""
        if not (self.is_local and os.path.isfile(self.path)):
            with self.writing() as path:
                yield path
            return
        folder = os.path.dirname(os.path.realpath(self.path))  # a link is written through
        with tempfile.TemporaryDirectory(prefix=DRAFT, dir=folder) as draft:
            yield (path := os.path.join(draft, self.name))
            shutil.copymode(self.path, path)
            for name in sorted(os.listdir(draft), key=lambda name: name == self.name):
                sync(new := os.path.join(draft, name))
                shutil.move(new, os.path.realpath((self.parent / name).path))

    def _download(self, target: Path) -> None:
        if self.is_folder():
            target.mkdir()
            for child in self.children():
                if not child.name.startswith((DRAFT, REPLACED)):
                    child._download(target / child.name)
        else:
            with self.access():
                self.fs.get_file(self.path, str(target))

    def kind(self) -> str | None:
        """Not fsspec's ``exists`` or ``isdir``, which take a refusal for a missing file."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), self.access():
            return self.fs.info(os.path.realpath(self.path) if self.is_local else self.path)["type"]
        return None

    @property
    def is_object_store(self) -> bool:
        protocol = self.fs.protocol
        return not _OBJECT_STORES.isdisjoint([protocol] if isinstance(protocol, str) else protocol)

    @contextlib.contextmanager
    def access(
        self, remedy: str = "check the URL, the credentials and the connection"
    ) -> Iterator[None]:
        """Each file system has errors of its own, so turn them into one short ``OSError``."""
        try:
            self.forget_listings()
            yield
        except Exception as error:
            if self.is_local:
                raise
            kind = FileNotFoundError if isinstance(error, FileNotFoundError) else OSError
            failure = kind(f"cannot access {self} ({reason(error)}); {remedy}")
            failure.strerror = reason(error)
            raise failure from None


def sync(path: str | Path) -> None:
    """Make a local file or folder survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
