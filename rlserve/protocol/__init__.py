"""What the client and the service both know. None of it needs Ray."""
