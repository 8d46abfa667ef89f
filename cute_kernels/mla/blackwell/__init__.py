"""Attention on Blackwell. Simulated, not run on hardware."""
