"""From a functional ATen graph to stages. Each family of operators has a file."""
