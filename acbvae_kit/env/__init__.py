"""Create, validate and step environments."""
