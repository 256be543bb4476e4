"""The kit's figures: whether the probe finds real faults, how many trials it saves, and what the kit costs."""
