"""The served rewards: a replica, its batching, and how the other deployments call it."""
