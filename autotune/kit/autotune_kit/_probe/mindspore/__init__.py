"""The probe in MindSpore: it runs a step's loss function again as it is and with no cast, and compares line by line.

MindSpore's dispatch mode misses views and much of the backward pass, and older releases have none, so it cannot carry a
shadow as PyTorch's does. Both passes run uncompiled, which is how a graph-mode script gets a line too.
"""
