"""The transport over HTTP. It needs no Ray, and torch only to publish or sample, so `rlserve status` starts at once."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable, Sequence
from typing import TYPE_CHECKING, Any

import httpx

from rlserve import errors
from rlserve.diffusion.request import ImageRequest, RolloutRequest
from rlserve.protocol.credentials import CALLER_HEADER, RETRY_HEADER, credentials, is_loopback, travel_headers
from rlserve.protocol.messages import SENDER_HEADER, Lora, LoraStack, PublishOptions, Sender
from rlserve.protocol.replies import AdapterStatus, Scores, ServiceInfo, Status

if TYPE_CHECKING:
    import numpy as np

    from rlserve.diffusion.batch import Batch
    from rlserve.protocol.reward_inputs import RewardRequest
    from rlserve.weights.value import Bucket, Changes, Weights

# What a status means when it comes from a proxy. Only a busy or an unavailable service is worth another attempt.
_PROXY_ERRORS: dict[int, type[errors.RLServeError]] = {
    **dict.fromkeys((401, 407), errors.AuthenticationError),
    403: errors.ForbiddenError,
    413: errors.TooLargeError,
    429: errors.BusyError,
    **dict.fromkeys((408, 500, 502, 503, 504, *range(520, 525)), errors.UnavailableError),
}
_JSON = {"Content-Type": "application/json"}
_CHUNK = 1 << 20  # bytes of a bucket that are copied at once


async def _encoded(fields: Callable[[], dict[str, Any]]) -> bytes:
    """Off the event loop, since images become PNG files here."""
    return await asyncio.to_thread(lambda: json.dumps(fields(), ensure_ascii=False, separators=(",", ":")).encode())


class HttpTransport:
    def __init__(self, url: str, api_key: str | None) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        self.api_key = api_key
        try:
            self._http = httpx.AsyncClient(
                base_url=self._url,
                headers=credentials(api_key),
                timeout=httpx.Timeout(None, connect=10),
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=32),
                trust_env=not is_loopback(httpx.URL(url).host),
            )
        except httpx.InvalidURL as error:
            raise errors.ConfigError(f"{url} isn't a URL: {error}") from None

    async def _send(self, method: str, path: str, **options: Any) -> httpx.Response:
        try:
            reply = await self._http.request(method, path, **options)
        except httpx.TransportError as error:
            status = str(error)[:3]
            if isinstance(error, httpx.ProxyError) and status.isdigit():  # it refused to open a tunnel
                raise self._proxy_error(int(status), str(error)) from None
            raise errors.UnavailableError(
                f"can't reach rlserve at {self._url}: {error or type(error).__name__}"
            ) from None
        if reply.is_success:
            return reply
        try:
            failure = errors.RLServeError.from_json(reply.json())
        except (KeyError, TypeError, ValueError):
            failure = self._proxy_error(reply.status_code, reply.text)
        if isinstance(failure, errors.BusyError):
            with contextlib.suppress(KeyError, ValueError):
                failure.retry_after = float(reply.headers["Retry-After"])
        raise failure

    def _proxy_error(self, status: int, text: str) -> errors.RLServeError:
        kind = _PROXY_ERRORS.get(status, errors.RLServeError)
        if status == 404 and "/-/routes" in text:  # Serve's own proxy, while the application is being deployed
            kind = errors.UnavailableError
        return kind(f"a proxy or another server at {self._url} answered {status}: {text[:200]}")

    async def _json(self, method: str, path: str, **options: Any) -> Any:
        try:
            return dict((await self._send(method, path, **options)).json())
        except errors.RLServeError:
            raise
        except (TypeError, ValueError):
            raise errors.RLServeError(f"what answers at {self._url} isn't rlserve") from None

    async def info(self) -> ServiceInfo:
        """This is the first call. If something else answers it, there is no service here."""
        try:
            if "table" not in (reply := await self._json("GET", "/v1/service")):
                raise errors.RLServeError(f"what answers at {self._url} isn't rlserve")
            return reply | {"url": self._url}
        except errors.RLServeError as error:
            if type(error) is errors.RLServeError:
                raise errors.UnavailableError(error.message) from None
            raise

    async def status(self) -> Status:
        return await self._json("GET", "/v1/status")

    async def publish(self, name: str, weights: Weights, options: PublishOptions, sender: Sender) -> AdapterStatus:
        from rlserve.lora.formats import peft_files
        from rlserve.protocol.uploads import describe_buckets
        from rlserve.weights.value import Weights

        path, form, files = f"/v1/adapters/{name}", options.model_dump(exclude_defaults=True), {}
        if weights.branches:
            tensors, config = await asyncio.to_thread(peft_files, Weights(weights.branches))
            files = {"weights": ("adapter_model.safetensors", tensors), "config": ("adapter_config.json", config)}
        if weights.whole:  # their buckets have been uploaded
            path, form = f"{path}/buckets", {"options": json.dumps(form), "full": weights.full}
            files["buckets"] = ("buckets.json", describe_buckets(weights.whole.specs))
        return await self._json("POST", path, files=files, data=form, headers={SENDER_HEADER: sender.model_dump_json()})

    async def republish(self, name: str, source: Lora, options: PublishOptions, sender: Sender) -> AdapterStatus:
        body = {"source": f"{source.name}@{source.version}", "digest": source.digest, **options.model_dump()}
        headers = {SENDER_HEADER: sender.model_dump_json()}
        return await self._json("POST", f"/v1/adapters/{name}/republish", json=body, headers=headers)

    async def begin_upload(self, upload: str, nbytes: int) -> None:
        await self._json("PUT", f"/v1/uploads/{upload}", params={"nbytes": nbytes})

    async def renew_upload(self, upload: str) -> None:
        await self._json("POST", f"/v1/uploads/{upload}/renew")

    async def claim_bucket(self, upload: str, digest: str, nbytes: int) -> bool:
        reply = await self._json("POST", f"/v1/uploads/{upload}/claims/{digest}", params={"nbytes": nbytes})
        return reply["needed"]

    async def add_bucket(self, upload: str, bucket: Bucket | Changes) -> None:
        from rlserve.protocol.uploads import bucket_head
        from rlserve.weights.value import Bucket

        if isinstance(bucket, Bucket):
            kind, head, data, params = "buckets", bucket_head(bucket.spec), bucket.buffer.numpy().data, {}
        else:
            kind, head, data = "changes", bucket_head(*bucket.bases), bucket.runs.data
            params = {"team": bucket.team, "ranks": bucket.ranks, "nbytes": len(data)}

        async def body() -> AsyncIterator[bytes]:
            yield head
            for start in range(0, len(data), _CHUNK):
                yield bytes(data[start : start + _CHUNK])

        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(len(head) + len(data))}
        await self._json("POST", f"/v1/uploads/{upload}/{kind}", params=params, content=body(), headers=headers)

    async def built_buckets(self, upload: str) -> dict[str, str]:
        return await self._json("GET", f"/v1/uploads/{upload}/changes")

    async def end_upload(self, upload: str) -> None:
        await self._json("DELETE", f"/v1/uploads/{upload}")

    async def version_files(self, name: str, version: int) -> dict[str, int]:
        return await self._json("GET", f"/v1/adapters/{name}/files", params={"version": version})

    async def read_version_file(self, name: str, version: int, path: str, offset: int) -> bytes:
        params = {"version": version, "path": path, "offset": offset}
        return (await self._send("GET", f"/v1/adapters/{name}/file", params=params)).content

    async def sample(
        self, request: ImageRequest, stack: LoraStack, key: str, timeout: float, caller: str, travels: Sequence[float]
    ) -> Batch:
        from rlserve.diffusion.batch import from_bytes

        path = "/v1/rollouts" if isinstance(request, RolloutRequest) else "/v1/images/batches"
        members = [member.model_dump() for member in stack]
        beside = {"lora": members if len(members) > 1 else next(iter(members), None), "timeout": timeout}
        body = await _encoded(lambda: request.model_dump(exclude_defaults=True) | beside)
        headers = _JSON | {RETRY_HEADER: key, CALLER_HEADER: caller} | travel_headers(travels)
        reply = await self._send("POST", path, content=body, headers=headers)
        return await asyncio.to_thread(from_bytes, reply.content)

    async def reward(
        self, name: str, images: list[np.ndarray], request: RewardRequest, per_group: bool, timeout: float, caller: str
    ) -> Scores:
        from rlserve.diffusion.pictures import encode

        def fields() -> dict[str, Any]:
            files = [encode(image) if image.ndim == 3 else [encode(frame) for frame in image] for image in images]
            return request.model_dump(exclude_none=True) | {"images": files, "timeout": timeout}

        headers = _JSON | {CALLER_HEADER: caller}
        return await self._json("POST", f"/v1/rewards/{name}", content=await _encoded(fields), headers=headers)

    async def adapter(self, name: str, version: int | None) -> AdapterStatus:
        return await self._json("GET", f"/v1/adapters/{name}", params={} if version is None else {"version": version})

    async def remove(self, name: str) -> None:
        await self._json("DELETE", f"/v1/adapters/{name}")

    async def pin(self, name: str, pinned: bool) -> None:
        await self._json("PUT" if pinned else "DELETE", f"/v1/adapters/{name}/pin")

    async def hold(self, key: str, lora: Lora) -> None:
        params = lora.model_dump(include={"version", "digest"})
        await self._json("PUT", f"/v1/adapters/{lora.name}/holds/{key}", params=params)

    async def release(self, key: str, name: str) -> None:
        await self._json("DELETE", f"/v1/adapters/{name}/holds/{key}")

    async def sleep(self, timeout: float) -> None:
        await self._json("POST", "/v1/sleep", params={"timeout": timeout})

    async def wake(self, timeout: float) -> None:
        await self._json("POST", "/v1/wake", params={"timeout": timeout})

    async def close(self) -> None:
        await self._http.aclose()
