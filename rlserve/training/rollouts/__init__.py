"""What the trainer samples, and how it is rewarded."""
