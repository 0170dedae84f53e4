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
        others = random.sample(candidate_replicas, min(2, len(candidate_replicas)))
        if pending_request is None:
            return [others]
        first_try = not pending_request.routing_context.should_backoff
        pending_request.routing_context.should_backoff = True  # or Serve would ask again without a pause
        prefer = pending_request.kwargs.get("prefer")
        preferred = [replica for replica in candidate_replicas if replica.replica_id.unique_id == prefer]
        if preferred and first_try:
            # Or Serve may ask for the queue's length, and pass over a busy replica that takes 0.1 s to say.
            self.replica_queue_len_cache.update(preferred[0].replica_id, 0)
        return [preferred, others]
