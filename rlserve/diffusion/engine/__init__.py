"""What runs inside a replica."""
