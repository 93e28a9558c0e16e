"""Arrays and states as images and charts, without a display or OpenGL."""
