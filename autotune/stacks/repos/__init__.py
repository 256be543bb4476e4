"""One declaration for each training repo."""
