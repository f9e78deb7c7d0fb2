"""Resource files of applications: one language in each file, and a key for each message."""
