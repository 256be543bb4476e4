"""A study in the forms that people and programs read. It is handed a snapshot, and never opens the study."""
