"""The result of traverse.py: verdicts, figures and the HTML page."""
