"""What is particular to S3: its errors, and uploads in parts that travel side by side."""

import contextlib
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import botocore.exceptions
import fsspec.asyn
import fsspec.config
import s3fs  # noqa: F401

from anyshard.errors import AnyshardError, StoreRefusedError
from anyshard.store.client import Client, Upload

PART_BYTES = 16 << 20
_PARTS_IN_FLIGHT = 8
_EQUAL_PARTS, _PARTS_PER_DOUBLING = 4000, 750
"""S3 takes 10,000 parts, so those of a very large object grow."""
_KEYS_PER_DELETE = 1000
_PASSING_CODES = ("RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch", "OperationAborted")
_NETWORK_ERRORS = (
    botocore.exceptions.ConnectionError,
    botocore.exceptions.HTTPClientError,
    botocore.exceptions.IncompleteReadError,
    botocore.exceptions.FlexibleChecksumError,
)


class S3Client(Client):
    credentials = (
        "the credentials (AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE) and the bucket's policy"
    )
    address = "AWS_ENDPOINT_URL and the network"

    def __init__(self, origin: str) -> None:
        # `request` does the retries and time-outs. Those of botocore and s3fs beneath it would multiply them.
        ours = {"retries": {"total_max_attempts": 1}, "read_timeout": None, "max_pool_connections": 64}
        theirs = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        super().__init__(origin, config_kwargs=ours | theirs, max_concurrency=1)
        self.fs.retries = 1

    def read(self, key: str, start: int | None = None, stop: int | None = None) -> bytes:
        try:
            return super().read(key, start, stop)
        except EOFError:
            return b""

    def read_with_version(self, key: str, start: int, stop: int) -> tuple[bytes, str]:
        """S3 names the version in the same answer, which s3fs drops."""

        async def get() -> tuple[bytes, str]:
            span = f"bytes={start}-{stop - 1}"
            answer = await self.fs._call_s3("get_object", Bucket=self.place(""), Key=key, Range=span)
            with contextlib.closing(answer["Body"]) as body:
                return await body.read(), answer["ETag"]

        try:
            return self.request(key, "read", lambda **limit: fsspec.asyn.sync(self.fs.loop, get, **limit), stop - start)
        except EOFError:
            return b"", ""

    def delete(self, keys: Sequence[str]) -> None:
        for start in range(0, len(keys), _KEYS_PER_DELETE):
            some = {"Objects": [{"Key": key} for key in keys[start : start + _KEYS_PER_DELETE]], "Quiet": True}
            if errors := self.call(keys[start], "delete_objects", verb="deleted", Delete=some).get("Errors"):
                key, code = errors[0].get("Key"), errors[0].get("Code")
                raise StoreRefusedError(f"{self.origin}/{key} cannot be deleted ({code}); check the bucket's policy.")

    def prune(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            for name, info in self.entries(key).items():
                if info.is_dir:
                    self.prune(f"{key}/{name}")
        with contextlib.suppress(StoreRefusedError):
            self.delete([f"{key}/"])

    def upload(self, key: str) -> Upload:
        return _UploadInParts(self, key)

    def abandon_uploads(self, key: str) -> None:
        with contextlib.suppress(StoreRefusedError, FileNotFoundError):
            seen = set[str]()
            while uploads := self.call(key, "list_multipart_uploads", Prefix=f"{key}/").get("Uploads"):
                if not (new := [upload for upload in uploads if upload["UploadId"] not in seen]):
                    return
                for upload in new:
                    seen.add(upload["UploadId"])
                    self.call(key, "abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"])

    def make_parent(self, key: str) -> None:
        """s3fs would make the bucket, and so hide a mistake in its name."""

    def call(
        self, key: str, method: str, verb: str = "written", dropped: threading.Event | None = None, **arguments: Any
    ) -> dict[str, Any]:
        def call(**limit: float) -> dict[str, Any]:
            return dict(self.fs.call_s3(method, Bucket=self.place(""), **arguments, **limit))

        return self.request(key, verb, call, len(arguments.get("Body", b"")), dropped)

    def lasting(self, error: Exception, what: str) -> Exception | None:
        answer = error if isinstance(error, botocore.exceptions.ClientError) else error.__cause__
        if isinstance(answer, botocore.exceptions.ClientError):
            return self._lasting_answer(answer.response, what)
        if isinstance(error, botocore.exceptions.NoCredentialsError | botocore.exceptions.PartialCredentialsError):
            fix = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
            return StoreRefusedError(f"{what}: there are no credentials; {fix}.")
        if isinstance(error, botocore.exceptions.BotoCoreError) and not isinstance(error, _NETWORK_ERRORS):
            return super().lasting(ValueError(str(error)), what)
        return super().lasting(error, what)

    def _lasting_answer(self, response: dict[str, Any], what: str) -> Exception | None:
        status, code = response["ResponseMetadata"].get("HTTPStatusCode", 500), response["Error"].get("Code", "")
        if code == "NoSuchBucket":
            fix = "create it, or check its name and AWS_ENDPOINT_URL"
            return StoreRefusedError(f"{what}: the bucket {self.place('')} does not exist; {fix}.")
        # A copy or the end of an upload can fail after its status of 200 has been sent.
        if code in _PASSING_CODES or status in (200, 408, 409, 429) or (status >= 500 and status != 501):
            return None
        if status in (404, 412, 416):
            return {404: FileNotFoundError(2, "No such object"), 412: FileExistsError(), 416: EOFError()}[status]
        cause = f"{code}: {response['Error'].get('Message', '')}".rstrip(": .")[:200]
        if status in (401, 403) or "Token" in code:
            return StoreRefusedError(f"{what}: access is denied ({cause}); check {self.credentials}.")
        return StoreRefusedError(f"{what} ({cause}); check the URL, AWS_ENDPOINT_URL and AWS_REGION.")


class _UploadInParts:
    """Each part is tried again by itself. An object of one part takes one request."""

    def __init__(self, client: S3Client, key: str) -> None:
        self._client, self._key = client, key
        self._buffer, self._size = bytearray(), 0
        self._upload: dict[str, Any] = {}
        self._parts: list[dict[str, Any]] = []
        self._in_flight: deque[Future[dict[str, Any]]] = deque()
        self._threads = ThreadPoolExecutor(_PARTS_IN_FLIGHT, "anyshard-upload")
        self._closed = threading.Event()

    def write(self, content: bytes | memoryview) -> None:
        rest = memoryview(content).cast("B") if len(content) else memoryview(b"")
        self._size += len(rest)
        while rest:
            if len(self._buffer) == self._part_bytes():
                self._send()
            room = self._part_bytes() - len(self._buffer)
            self._buffer += rest[:room]
            rest = rest[room:]

    def finish(self) -> None:
        client, key = self._client, self._key
        if not self._upload:
            client.write(key, bytes(self._buffer))
            return
        self._send()
        self._wait(0)
        try:
            client.call(key, "complete_multipart_upload", MultipartUpload={"Parts": self._parts}, **self._upload)
        except FileNotFoundError:
            # An earlier try may have done it, and lost only its answer.
            if client.info(key).st_size != self._size:
                raise
        self._upload = {}

    def close(self) -> None:
        # A part that went on trying would keep the process from ending.
        self._closed.set()
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self._upload:
            with contextlib.suppress(AnyshardError, FileNotFoundError):
                self._client.call(self._key, "abort_multipart_upload", dropped=self._closed, **self._upload)

    def _part_bytes(self) -> int:
        sent = len(self._parts) + len(self._in_flight)
        return PART_BYTES << max(0, (sent - _EQUAL_PARTS) // _PARTS_PER_DOUBLING)

    def _send(self) -> None:
        if not self._upload:
            created = self._client.call(self._key, "create_multipart_upload", Key=self._key)
            self._upload = {"Key": self._key, "UploadId": created["UploadId"]}
        self._wait(_PARTS_IN_FLIGHT - 1)
        number = len(self._parts) + len(self._in_flight) + 1
        self._in_flight.append(self._threads.submit(self._send_part, number, bytes(self._buffer)))
        self._buffer.clear()

    def _send_part(self, number: int, content: bytes) -> dict[str, Any]:
        part = {"PartNumber": number, "Body": content, **self._upload}
        answer = self._client.call(self._key, "upload_part", dropped=self._closed, **part)
        return {"PartNumber": number, "ETag": answer["ETag"]}

    def _wait(self, left: int) -> None:
        while len(self._in_flight) > left:
            self._parts.append(self._in_flight.popleft().result())
