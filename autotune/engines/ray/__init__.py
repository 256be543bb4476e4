"""All code that imports Ray. It runs in the broker and in Ray's workers, never in the driver."""
