"""Faster forward passes than eager ones, each used only once it has been seen to give the same bits."""
