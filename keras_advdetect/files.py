"""Reads and writes local files and URIs. A reader sees the old file or the new one, never half of one."""

import contextlib
import os
import re
import shutil
import tempfile
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf
from tensorflow.io import gfile

PathLike = str | os.PathLike[str]


def as_uri(path: PathLike) -> str | None:
    """`path` as a URI such as `gs://bucket/name`, or None if it is a local path."""
    # `pathlib` shortens the two slashes to one. A single letter is a Windows drive.
    if not (match := re.fullmatch(r"([a-z][a-z0-9+.-]+):/+(.*)", os.fspath(path), re.DOTALL)):
        return None
    scheme, rest = match.groups()
    return f"file:///{rest}" if scheme == "file" else f"{scheme}://{rest}"


def printable(text: str) -> str:
    """`text` in a form that UTF-8 can encode. Bytes of a file name that are not UTF-8 become escapes, as `\\udce9`."""
    return text.encode("utf-8", "backslashreplace").decode()


def exists(path: PathLike) -> bool:
    with os_errors(path):
        return gfile.exists(uri) if (uri := as_uri(path)) else Path(path).exists()


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a temporary local path with the same name, and move it to `path` if the block succeeds.

    A file that is replaced keeps its mode and owner, and a symbolic link keeps pointing at it. For a URI, a folder
    is uploaded one whole file at a time.
    """
    if uri := as_uri(path):
        with tempfile.TemporaryDirectory() as folder:
            yield (partial := Path(folder, Path(uri).name))
            upload(partial, uri)
        return
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as folder:
        partial = Path(folder, Path(path).name)
        with os_errors(path):
            yield partial
        if target.exists():
            before = target.stat()
            with contextlib.suppress(PermissionError):  # only root may give a file away
                shutil.chown(partial, before.st_uid, before.st_gid)
            shutil.copymode(target, partial)
        partial.replace(target)


def upload(local: Path, uri: str, last: str = "") -> None:
    """Copy a file or a folder to `uri`. A file named `last` goes last, since buckets cannot rename a folder."""
    files = filter(Path.is_file, local.rglob("*")) if local.is_dir() else [local]
    with os_errors(uri):
        for file in sorted(files, key=lambda file: file.name == last):
            target = f"{uri}/{file.relative_to(local).as_posix()}" if local.is_dir() else uri
            folder = target.rpartition("/")[0]
            partial = f"{folder}/.partial-{uuid.uuid4().hex}"
            gfile.makedirs(folder)
            try:
                gfile.copy(str(file), partial)
                gfile.rename(partial, target, overwrite=True)
            finally:
                if gfile.exists(partial):
                    gfile.remove(partial)


@contextlib.contextmanager
def fetched(path: PathLike) -> Iterator[Path]:
    """Yield a local path to the file: its own, or that of a temporary copy if it is at a URI."""
    if not (uri := as_uri(path)):
        yield Path(path)
        return
    with tempfile.TemporaryDirectory() as folder:
        with os_errors(uri):
            gfile.copy(uri, str(local := Path(folder, Path(uri).name)))
        yield local


@contextlib.contextmanager
def os_errors(path: PathLike) -> Iterator[None]:
    """Raise TensorFlow's file errors as Python's, and name `path` in errors that name no file, such as a full disk."""
    try:
        yield
    except tf.errors.NotFoundError as error:
        raise FileNotFoundError(f"{path} does not exist.") from error
    except tf.errors.UnimplementedError as error:
        raise OSError(f"TensorFlow has no file system for {path}.") from error
    except (tf.errors.ResourceExhaustedError, tf.errors.PermissionDeniedError, tf.errors.UnknownError) as error:
        raise OSError(f"{path}: {error.message}") from error
    except OSError as error:
        if error.errno is None or error.filename:
            raise
        raise OSError(error.errno, os.strerror(error.errno), os.fspath(path)) from error


@contextlib.contextmanager
def reading_archive(path: PathLike) -> Iterator[None]:
    """Raise the many errors of a damaged zip archive as one `ValueError` that names it."""
    try:
        with os_errors(path):
            yield
    except (zipfile.BadZipFile, zlib.error, EOFError, UnicodeDecodeError, NotImplementedError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
