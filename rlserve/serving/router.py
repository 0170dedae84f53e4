"""Serve's request router, made to honour the choice of `ingress.dispatch`. Serve pickles this whole module."""

import random
from typing import Any

from ray.serve.request_router import RequestRouter


class PreferenceRouter(RequestRouter):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # On a `direct` handle, Serve would ask for the queue's length before every call. Our queues are never full.
        kwargs["use_replica_queue_len_cache"] = True
        super().__init__(*args, **kwargs)

    async def choose_replicas(self, candidate_replicas: list[Any], pending_request: Any = None) -> list[list[Any]]:
        prefer = None
        if pending_request is not None:
            prefer = pending_request.kwargs.get("prefer")
            pending_request.routing_context.should_backoff = True  # or Serve would ask again without a pause
        preferred = [replica for replica in candidate_replicas if replica.replica_id.unique_id == prefer]
        return [preferred, random.sample(candidate_replicas, min(2, len(candidate_replicas)))]
