"""The loop: ask the search, run trials, record, finish. It decides nothing about recipes."""
