"""How well `autotune compare` names the mistakes in a port."""
