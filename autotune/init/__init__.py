"""`autotune init`: write a first target file, or copy out a demo. Nothing here runs a trial or changes a file."""
