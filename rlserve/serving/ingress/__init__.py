"""The way in for requests, over HTTP and from Ray clients."""
