"""Faults that come late, cured and confirmed inside `reference.window`."""
