"""A private Ray, where the workers go, and starting the service."""
