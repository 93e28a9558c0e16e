"""The lab: lab.ipynb, its environment, the checks of its exercises, and its metrics and plots."""
