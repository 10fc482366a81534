"""From settings and arrays to jobs, and the runner that trains them as one batch."""
