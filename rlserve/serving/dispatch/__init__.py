"""Admitted work waits here, and goes to the replicas in shares as they have room."""

from rlserve.serving.dispatch.dispatcher import Dispatcher, TimedReply

__all__ = ["Dispatcher", "TimedReply"]
