"""Schedules, search, videos and the interactive window of govern.py."""
