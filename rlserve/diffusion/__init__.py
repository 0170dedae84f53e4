"""How samples are made. Needs diffusers, never Ray."""
