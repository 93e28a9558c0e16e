"""The scripts that produce the figures in docs/ and the files in pretrained/. Run them with `python -m`."""
