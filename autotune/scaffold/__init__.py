"""Write into the user's folders when asked to: a first target file, a demo, an exported recipe.

Nothing here runs a trial, and only `handover.apply` changes a file of the user's.
"""
