"""The publisher's side of whole tensors: their buckets in the object store, and full weights on the disk."""
