"""The one way to a path that a user gives: a local path, or a URL of Spark or of fsspec."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import fsspec
from fsspec.implementations.local import LocalFileSystem

PathLike: TypeAlias = str | os.PathLike[str]

DRAFT = ".unfinished-"  # starts the name of a folder that an upload fills first
_REPLACED = ".replaced-"  # starts the name of a folder that holds old files until new ones are in
_STORES = "s3[an]?|gc?s|hdfs|webhdfs|viewfs|dbfs|abfss?|wasbs?|az|oss|https?|file"
# Any scheme before one slash. A store's scheme also with other slips, or after ``abspath``.
_MISTYPED = re.compile(
    rf"\s*(?P<any>[a-z][a-z0-9+.-]*):/"
    rf"|\s*(?P<slip>{_STORES})(?::(?!:)|;?//)"
    rf"|.*/(?P<inner>{_STORES}):/",
    re.IGNORECASE,
)
_FILE_URL = re.compile(r"file:(?://localhost(?=/)|//(?=[/.~])|(?=/(?!/)))")
# These have no folders, and show an uploaded file whole or not at all.
_OBJECT_STORES = {"s3", "gs", "abfs", "memory"}
# A model in several files is found through one of these, so they are put in place last, in order.
_ENTRY_FILES = (".index", ".json", "saved_model.pb", "checkpoint")
_THROUGH_SPARK = "; or first start a classic Spark session that has this file system's jars"


def check_writable(path: PathLike) -> str:
    """Fail now, and not after training, if a file or a folder cannot be written at ``path``.

    It makes the folder above ``path``, and leaves nothing else behind.

    Args:
        path: A local path or a URL.

    Returns:
        The URL, or else the absolute local path.

    Example:
        >>> from tfspark import check_writable
        >>> check_writable("memory://models/digits")
        'memory://models/digits'
    """
    location = locate(path)
    (location if location.is_folder() else location.parent).probe()
    return location.path if location.is_local else location.url


def locate(given: PathLike, is_for_tasks: bool = False) -> Location:
    """Find a path's file system. What looks like a URL is never taken for a local path.

    A classic Spark opens every scheme that it knows, unless the location ``is_for_tasks``, whose
    Python has no way to a JVM. fsspec opens the rest.
    """
    url = re.sub(r"^dbfs:/(?!/)", "dbfs:///", os.fspath(given))  # which never has a host
    if is_file := _FILE_URL.match(url):
        return _local(url, url[is_file.end() :])
    if url.startswith("file:"):
        raise ValueError(f"{url!r} has no absolute path; write file:///PATH, or a plain path")
    if "://" in url:
        return _remote(url, is_for_tasks)
    if slip := _MISTYPED.match(url):
        scheme, rest = slip[slip.lastindex or 0].lower(), url[slip.end() :].lstrip("/\\")
        raise ValueError(
            f"{url!r} is not a URL; write {scheme}://{rest} if that starts with a bucket or a "
            f"host, and else {scheme}:///{rest}. Pass a URL as a string, since a Path drops slashes"
        )
    return _local(url, url)


def locate_prefix(given: PathLike) -> Location:
    """To TensorFlow, ``model/`` is the prefix of ``model/.index``, so the last slash is kept."""
    return locate(given) / "" if os.fspath(given).endswith("/") else locate(given)


def _local(url: str, path: str) -> Location:
    # Not ``url_to_fs``, which would cut the path at "::".
    return Location(str(Path(os.path.expanduser(path)).absolute()), LocalFileSystem(), url)


def _remote(url: str, is_for_tasks: bool) -> Location:
    from tfspark.spark import hadoop

    try:
        found = None if is_for_tasks else hadoop.open_url(url)
    except Exception as error:
        raise ValueError(
            f"Spark cannot open {_shown(url)!r} ({_reason(error)}); check the URL, and Spark's "
            "settings for this file system"
        ) from None
    fs, path = found or _open_with_fsspec(url, "" if is_for_tasks else _THROUGH_SPARK)
    return Location(path.rstrip("/"), fs, url)


def _open_with_fsspec(url: str, other_remedy: str) -> tuple[Any, str]:
    schemes = re.findall(r"(?:^|::)([^:]*)(?=://)", url)
    known = {*fsspec.available_protocols(), *fsspec.registry}
    if unknown := [scheme for scheme in schemes if scheme not in known]:
        package = "adlfs" if unknown[0] == "abfss" else "the fsspec package that provides it"
        raise ValueError(
            f"cannot open {_shown(url)!r}: the scheme {unknown[0]!r} is unknown; correct it, or "
            f"install {package}{other_remedy}"
        )
    try:
        return fsspec.core.url_to_fs(url)
    except ImportError as error:  # fsspec's text names the package
        raise ValueError(f"cannot open {_shown(url)!r}: {error}{other_remedy}") from None
    except Exception as error:
        raise ValueError(
            f"cannot open {_shown(url)!r} ({_reason(error)}); give fsspec this file system's "
            f"settings and libraries, or mount it and pass a local path{other_remedy}"
        ) from None


@dataclass(frozen=True, order=True)
class Location:
    """A file or a folder. Names are never read as patterns, and listings are never cached."""

    path: str  #: as the file system spells it
    fs: Any = field(compare=False)
    url: str = field(compare=False)  #: as the user spelled it

    def __str__(self) -> str:
        return _shown(self.url)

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
        return self._kind() is not None

    def is_folder(self) -> bool:
        return self._kind() == "directory"

    def children(self) -> list[Location]:
        """List a folder. What is missing, or is a file, has no children."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), self._access():
            paths = {path.rstrip("/") for path in self.fs.ls(self.path, detail=False)}
            return [
                self / posixpath.basename(path) for path in sorted(paths - {self.path.rstrip("/")})
            ]
        return []

    def read_bytes(self) -> bytes:
        with self._access():
            return self.fs.cat_file(self.path)

    def read_tail(self, size: int) -> bytes:
        with self._access():
            return self.fs.cat_file(self.path, start=-size)

    def write_bytes(self, content: bytes) -> None:
        """Write a file into a folder that exists. The file appears whole, or not at all."""
        if self._is_object_store:
            with self._access():
                self.fs.pipe_file(self.path, content)
            return
        partial = self.parent / f".{uuid.uuid4().hex}.partial"
        with self._access():
            self.fs.pipe_file(partial.path, content)
        if self.is_local:
            sync(partial.path)
        self.parent._move_in({self.name: partial})
        if self.is_local:
            sync(self.parent.path)

    def forget_listings(self) -> None:
        """fsspec keeps names and sizes for as long as the process lives."""
        self.fs.invalidate_cache()
        self.fs.dircache.clear()  # which the call above leaves to each file system

    def make_folder(self) -> None:
        if not self._is_object_store:  # where ``makedirs`` would create a mistyped bucket
            with self._access():
                self.fs.makedirs(self.path, exist_ok=True)

    def probe(self) -> None:
        """Make this folder, and fail if it takes no file."""
        self.make_folder()
        probe = replace(self, path=f"{self.path}/.writable-{uuid.uuid4().hex}")
        probe.touch()
        probe.remove_file()

    def touch(self) -> None:
        with self._access():
            self.fs.pipe_file(self.path, b"")

    def remove_file(self) -> None:
        with self._access():
            try:
                self.fs.rm_file(self.path)
            except NotImplementedError:  # DBFS has only ``rm``, which there takes no pattern
                self.fs.rm(self.path)

    def remove_folder(self) -> None:
        """File by file, since ``rm`` would read brackets in the path as a pattern."""
        for child in self.children():
            child.remove_folder() if child.is_folder() else child.remove_file()
        if self._is_object_store and not getattr(self.fs, "marks_folders", False):
            return
        if self.exists():
            with self._access():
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
        kind = self._kind()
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
                self._upload(Path(staging, self.name))
            else:
                self.parent._upload(Path(staging))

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

    def _upload(self, source: Path) -> None:
        """Copy a local folder's files into this one, so that no mix of old and new files loads.

        Unless each file is new or stands alone, all go to a draft folder before any is replaced.
        """
        files = (str(path.relative_to(source)) for path in source.rglob("*") if path.is_file())
        names = sorted(files, key=lambda name: (_entry_rank(name), name))
        model = [name for name in names if name != "checkpoint"]  # which only points at a model
        old = [name for name in model if (self / name).exists()] if len(model) > 1 else []
        is_direct = self._is_object_store and not old
        draft = self if is_direct else self / f"{DRAFT}{uuid.uuid4().hex[:8]}"
        for name in names:
            (draft / name).parent.make_folder()
            with (self / name)._access():
                self.fs.put_file(str(source / name), (draft / name).path)
        if is_direct:
            return
        if not self._is_object_store:
            self._move_in({name: draft / name for name in names})
        else:
            with self._access(f"the new files are whole in {draft}, so save again or copy them"):
                for name in filter(_entry_rank, reversed(old)):
                    self.fs.rm_file((self / name).path)
                for name in names:
                    self.fs.cp_file((draft / name).path, (self / name).path)
        draft.remove_folder()

    def _move_in(self, files: Mapping[str, Location]) -> None:
        """Move files into this folder, under these names and in this order. No file is lost.

        HDFS and others do not rename onto a file, and a model of several files must not be mixed
        with the old one. So the old files step aside first, and come back after a failure.
        """
        kinds = {name: (self / name)._kind() for name in files}
        if folders := [name for name, kind in kinds.items() if kind == "directory"]:
            raise IsADirectoryError(f"{self / folders[0]} is a folder; choose another path")
        old = [name for name in reversed(kinds) if kinds[name]]
        if len(files) == 1 and old:
            with contextlib.suppress(OSError):  # where this works, it takes one step
                return files[old[0]]._move(self / old[0])
        aside, begun = self / f"{_REPLACED}{uuid.uuid4().hex[:8]}", []
        moves = [(self / name, aside / name) for name in old]
        try:
            for source, target in moves + [(file, self / name) for name, file in files.items()]:
                begun.append((source, target))
                source._move(target)
        except OSError as error:
            new = list(files.values())[-1].parent
            left = f"it is as it was, and the new files are in {new}"
            try:
                for source, target in reversed(begun):  # the last may or may not have happened
                    if target.exists():
                        target.remove_file() if source.exists() else target._move(source)
                aside.remove_folder()
            except OSError:
                left = f"the old files that it lacks are in {aside}, and the new ones in {new}"
            raise OSError(f"cannot move files into {self} ({_reason(error)}); {left}") from None
        if old:
            aside.remove_folder()

    def _move(self, target: Location) -> None:
        target.parent.make_folder()
        with self._access():
            self.fs.mv(self.path, target.path)
        if self.exists():  # fsspec ignores WebHDFS's answer that it did not rename
            raise OSError(f"the file system did not rename {self}")

    def _download(self, target: Path) -> None:
        if self.is_folder():
            target.mkdir()
            for child in self.children():
                if not child.name.startswith((DRAFT, _REPLACED)):
                    child._download(target / child.name)
        else:
            with self._access():
                self.fs.get_file(self.path, str(target))

    def _kind(self) -> str | None:
        """Not fsspec's ``exists`` or ``isdir``, which take a refusal for a missing file."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), self._access():
            return self.fs.info(os.path.realpath(self.path) if self.is_local else self.path)["type"]
        return None

    @property
    def _is_object_store(self) -> bool:
        protocol = self.fs.protocol
        return not _OBJECT_STORES.isdisjoint([protocol] if isinstance(protocol, str) else protocol)

    @contextlib.contextmanager
    def _access(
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
            failure = kind(f"cannot access {self} ({_reason(error)}); {remedy}")
            failure.strerror = _reason(error)
            raise failure from None


def sync(path: PathLike) -> None:
    """Make a local file or folder survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _entry_rank(name: str) -> int:
    return max((n for n, end in enumerate(_ENTRY_FILES, 1) if name.endswith(end)), default=0)


def _reason(error: Exception) -> str:
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return f"{_shown(text.splitlines()[0]):.200}"


def _shown(text: str) -> str:
    """Hide the password in a URL."""
    return re.sub(r"(://[^/:@]*):[^/@]*@", r"\1:***@", text)
