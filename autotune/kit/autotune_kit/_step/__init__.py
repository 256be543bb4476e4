"""Turns a script's training step into a function of the batch, which can be traced as often as is needed."""
