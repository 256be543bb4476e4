"""`autotune run` on a real Ray cluster of several nodes on loopback, with logical NPUs and a trainer that sleeps."""
