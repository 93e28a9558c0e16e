"""Network layers, observation and action preprocessing, and the optimizer."""
