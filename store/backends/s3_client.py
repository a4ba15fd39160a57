"""The S3 client, with per-request retries and error messages that contain no credentials."""

import math
import os
import random
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache

from obstore import exceptions
from obstore.store import S3Store

from ..errors import StorageError, UnavailableError

TIMEOUT_VARIABLE = "LAYERTAP_STORAGE_SECONDS"
_INITIAL_TIMEOUT_FRACTION = 1 / 12
"""Scales the timeout until the server's first response, so that a wrong endpoint fails quickly."""


class AccessDeniedError(StorageError):
    """The server rejected the credentials for this request."""


@dataclass
class S3Connection:
    """Each process reads credentials from its environment, so a pickled connection contains none."""

    bucket: str
    url: str
    has_responded: bool = False

    def send_request[T](self, operation: Callable[[S3Store], T]) -> T:
        """Call `operation(client)`, and retry transient failures until the timeout.

        obstore's own retries cannot be interrupted, and do not repeat a conditional write whose response was lost.
        Raises FileNotFoundError, AlreadyExistsError, EOFError for a range past the end, or StorageError.
        """
        timeout = _get_timeout()
        client, start_time, delay = self._get_client(timeout), time.monotonic(), 0.1
        while True:
            try:
                result = operation(client)
            except FileNotFoundError, exceptions.AlreadyExistsError:
                self.has_responded = True
                raise
            except (exceptions.BaseError, OSError) as error:
                # Only status and error codes are shown, since the message may quote the access key or session token.
                message = str(error)
            else:
                self.has_responded = True
                return result
            cause, elapsed = self._describe_transient_error(message), time.monotonic() - start_time
            if elapsed >= timeout * (1 if self.has_responded else _INITIAL_TIMEOUT_FRACTION):
                raise UnavailableError(
                    f"{self.url} failed for {elapsed:.0f} s ({cause}); nothing committed is lost, so check "
                    "the network and AWS_ENDPOINT_URL, and rerun"
                )
            time.sleep(delay * random.SystemRandom().uniform(0.5, 1))
            delay = min(2 * delay, timeout / 20)

    def _describe_transient_error(self, message: str) -> str:
        """Return a short cause for the obstore error `message` if it is transient. Raise if it is permanent."""
        status = int(match[1]) if (match := re.search(r"status code: (\d{3})", message)) else None
        code = match[1] if (match := re.search(r"<Code>([A-Za-z]{1,40})</Code>", message)) else ""
        cause = f"HTTP {status} {code}".strip() if status else "no response"
        if re.search(r"performing \w+ \S+/latest/(api/token|meta-data/)", message):
            if self.has_responded:
                return "the instance role returned no credentials"
            raise StorageError(
                f"found no credentials for {self.url}; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY on every node, "
                "or AWS_SKIP_SIGNATURE=true for a public bucket"
            )
        if code == "NoSuchBucket":
            raise self.create_missing_bucket_error()
        if status == 416:
            raise EOFError
        is_redirect = "redirect" in message.partition("\n")[0].rpartition(" - ")[2].lower()
        if is_redirect or code == "AuthorizationHeaderMalformed":
            raise StorageError(f"the bucket of {self.url} is in another region; set AWS_REGION")
        if status in (401, 403) or code in ("ExpiredToken", "InvalidToken"):
            raise AccessDeniedError(
                f"{self.url} rejected these credentials ({cause}); check the AWS_ variables and their permissions"
            )
        if status in (None, 408, 429, 500, 502, 503, 504) or code == "RequestTimeout":
            return cause
        raise StorageError(f"{self.url} rejected a request ({cause}); check the server's free space and settings")

    def create_missing_bucket_error(self) -> StorageError:
        return StorageError(f"there is no bucket {self.bucket!r}; create it, or check AWS_ENDPOINT_URL")

    def _get_client(self, timeout: float) -> S3Store:
        variables = frozenset((name, value) for name, value in os.environ.items() if name.startswith("AWS_"))
        try:
            return _create_client(self.bucket, variables, timeout)
        except exceptions.BaseError, ValueError:
            raise StorageError(
                f"cannot connect to {self.url}: an AWS_ variable is malformed, or only one of AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY is set"
            ) from None


@lru_cache(16)
def _create_client(bucket: str, variables: frozenset[tuple[str, str]], timeout: float) -> S3Store:
    """Create a client. obstore reads the environment, so `variables` only serves validation and as the cache key."""
    for name, value in variables:  # obstore's Rust code panics on the values that are rejected here.
        if re.fullmatch(r"AWS_ENDPOINT(_URL(_S3)?)?", name) and not re.fullmatch(r"https?://[\w.:/@%~\[\]-]+", value):
            raise StorageError(f"{name} must be a URL such as https://host:9000")
        if re.fullmatch(r"AWS_\w*(KEY|KEY_ID|TOKEN|REGION)", name) and not re.fullmatch(r"[!-~]*", value):
            raise StorageError(f"{name} contains whitespace or a non-ASCII character; remove it")
    is_http = any(name.startswith("AWS_ENDPOINT") and value.startswith("http://") for name, value in variables)
    return S3Store(
        bucket,
        client_options={"allow_http": is_http, "timeout": timedelta(seconds=max(5, timeout / 2))},
        # obstore's own retries repeat a failed part of a multipart upload without restarting the whole upload.
        retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=2)},
    )


def _get_timeout() -> float:
    with suppress(ValueError):
        if 0 < (seconds := float(os.environ.get(TIMEOUT_VARIABLE, 120))) < math.inf:
            return seconds
    raise StorageError(f"{TIMEOUT_VARIABLE}={os.environ[TIMEOUT_VARIABLE]!r} must be a positive number of seconds")
