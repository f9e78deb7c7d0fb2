"""The command line: argument parsing, help and error reporting."""
