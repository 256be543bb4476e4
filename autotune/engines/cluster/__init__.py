"""All code that imports Ray. It runs in the keeper and in Ray's workers, never in the driver."""
