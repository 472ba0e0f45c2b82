"""Reaches object stores through fsspec, in a process that a worker or a command starts.

Its standard input is a socket that brings connections. On each, a message is the sizes of two parts
and then the parts: JSON, and bytes. A request names a method of `_Connection`, a URL and arguments.
An answer has a "result", or else a gRPC status as "code" and "message".
"""

import contextlib
import functools
import json
import socket
import struct
import threading
from typing import Any

# Other kinds of URL that fsspec knows are not durable, or have folders of their own.
_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_SIZES = struct.Struct("<QQ")
_INVALID_ARGUMENT, _NOT_FOUND, _UNAVAILABLE = 3, 5, 14
_WRITES = {"create", "append", "finish", "put"}  # If these find nothing, the bucket is missing.
_BLOCK_BYTES = 4 << 20
_HEADER_BYTES = 64  # A read that begins here is of a header or of a small file.
_opening = threading.Lock()


class _RefusalError(Exception):
    """Says that the URL cannot work, however often it is tried."""


class _NoBucketError(Exception):
    """Says that the store has no such bucket, which is not the same as an empty directory."""


@functools.cache
def _file_system(scheme: str) -> Any:
    if scheme not in _PACKAGES:
        raise _RefusalError(
            f"{scheme}:// is not an object store. Use s3://, gs://, az:// or a directory."
        )
    try:
        import fsspec

        return fsspec.filesystem(scheme, use_listings_cache=False)
    except ImportError as error:
        raise _RefusalError(
            f"{scheme}:// needs the package {_PACKAGES[scheme]}, which cannot be imported "
            f"({error.__cause__ or error}). Install it on every host."
        ) from None


def _store_of(url: str) -> Any:
    with _opening:
        return _file_system(url.partition(":")[0])


def _listing(store: Any, url: str) -> list[dict[str, Any]]:
    with contextlib.suppress(FileNotFoundError):
        return list(store.ls(url, detail=True))
    bucket = url.partition("://")[2].partition("/")[0]
    try:
        store.info(bucket)
    except FileNotFoundError:
        raise _NoBucketError(f'there is no bucket "{bucket}"') from None
    except PermissionError:
        pass  # The bucket exists, and the job may see only its own folder there.
    return []


class _OpenFiles:
    """Keeps a few files open, since a load reads each in many small pieces, and mostly in order."""

    _MOST = 4

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._files: dict[str, Any] = {}  # The one that was read last comes last.

    def read(self, url: str, offset: int, count: int) -> bytes:
        with self._lock:
            file = self._files.pop(url, None) or _store_of(url).open(
                url,
                block_size=_BLOCK_BYTES,
                cache_type="background",
                cache_options={"maxblocks": 4},
            )
            file.seek(offset)
            content = bytes(file.read(count))
            self._files[url] = file
            if len(self._files) > self._MOST:
                self._files.pop(next(iter(self._files)))
            return content

    def forget(self, url: str) -> None:
        self._files.pop(url, None)  # It takes no lock, so that a lease never waits for a download.


_OPEN_FILES = _OpenFiles()


class _Connection:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._upload: Any = None

    def run(self) -> None:
        with self._socket, self._socket.makefile("rwb") as stream, contextlib.suppress(OSError):
            while len(sizes := stream.read(_SIZES.size)) == _SIZES.size:
                text, content = map(stream.read, expected := _SIZES.unpack(sizes))
                if (len(text), len(content)) != expected:
                    break
                answer, content = self._answer(json.loads(text), content)
                text = json.dumps(answer).encode()
                stream.writelines([_SIZES.pack(len(text), len(content)), text, content])
                stream.flush()
        if self._upload is not None:
            # An open file would publish what it has so far, as it is collected.
            self._upload.closed = True
            with contextlib.suppress(Exception):
                self._upload.discard()

    def _answer(self, request: dict[str, Any], content: bytes) -> tuple[dict[str, Any], bytes]:
        call, url = request["call"], request["url"]
        arguments = [content] if call in ("append", "put") else request["arguments"] or ()
        try:
            result = getattr(self, call)(_store_of(url), url, *arguments)
        except _RefusalError as error:
            return {"code": _INVALID_ARGUMENT, "message": f"cannot use {url}: {error}"}, b""
        except Exception as error:  # Each store's library has exceptions of its own.
            if isinstance(error, FileNotFoundError) and call not in _WRITES:
                return {"code": _NOT_FOUND, "message": f"{url} is missing"}, b""
            kind = "" if isinstance(error, _NoBucketError) else f"{type(error).__name__}: "
            cause = f"{kind}{error}".rstrip(".")
            message = (
                f"cannot {'write' if call in _WRITES else 'reach'} {url}: {cause}. Check the "
                "bucket, and the endpoint and credentials that the job was launched with."
            )
            return {"code": _UNAVAILABLE, "message": message}, b""
        return (
            ({"result": None}, result) if isinstance(result, bytes) else ({"result": result}, b"")
        )

    def describe(self, store: Any, url: str) -> dict[str, int]:
        _OPEN_FILES.forget(url)
        if (found := store.info(url))["type"] != "file":
            raise FileNotFoundError(url)
        modified = found.get("LastModified") or store.modified(url)
        return {"bytes": found["size"], "unix_ms": int(modified.timestamp() * 1000)}

    def read(self, store: Any, url: str, offset: int, count: int) -> bytes:
        if offset < _HEADER_BYTES:
            return bytes(store.cat_file(url, start=offset, end=offset + count))
        return _OPEN_FILES.read(url, offset, count)

    def entries(self, store: Any, url: str) -> list[dict[str, Any]]:
        prefix = url.partition("://")[2].rstrip("/")
        entries = []
        for found in _listing(store, url):
            if found["name"] == prefix and found["type"] == "file" and found["size"]:
                raise _RefusalError("it is a file. Give a directory of checkpoints.")
            # A console marks a folder with an empty object of the folder's own name.
            if (path := found["name"].rstrip("/")) != prefix:
                name, is_folder = path.rpartition("/")[2], found["type"] == "directory"
                entries.append({"name": name, "is_folder": is_folder})
        if not entries:
            raise FileNotFoundError(url)
        return entries

    def create(self, store: Any, url: str) -> None:
        self._upload = store.open(url, "wb")

    def append(self, _store: Any, _url: str, content: bytes) -> None:
        self._upload.write(content)

    def finish(self, _store: Any, _url: str) -> None:
        self._upload.close()
        self._upload = None

    def put(self, store: Any, url: str, content: bytes) -> None:
        store.pipe_file(url, content)

    def touch(self, store: Any, url: str) -> None:
        store.pipe_file(url, store.cat_file(url))

    def remove(self, store: Any, url: str) -> None:
        self.describe(store, url)  # A store does not say whether there was anything to remove.
        store.rm_file(url)

    def abort_uploads(self, store: Any, url: str) -> None:
        """Discards the parts that killed uploads have left in a folder, which S3 would bill for."""
        if not url.startswith("s3:"):
            return
        bucket, folder, _ = store.split_path(url)
        found = store.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=f"{folder}/")
        for upload in found.get("Uploads", ()):
            place = {"Bucket": bucket, "Key": upload["Key"], "UploadId": upload["UploadId"]}
            store.call_s3("abort_multipart_upload", **place)


def serve() -> None:
    """Returns when the process that started this one has ended."""
    source = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(source, 1, 1)[1]:
        connection = _Connection(socket.socket(fileno=descriptors[0]))
        threading.Thread(target=connection.run, daemon=True).start()
