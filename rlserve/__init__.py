"""The rollout service for reinforcement learning on diffusion models."""
