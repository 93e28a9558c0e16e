"""Files and data sources: checkpoints, logs, offline datasets and output directories."""
