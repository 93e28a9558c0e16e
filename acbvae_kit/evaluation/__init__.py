"""Rollouts and metrics for a trained agent."""
