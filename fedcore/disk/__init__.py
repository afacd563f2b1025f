"""Files that survive a crash, locks and databases."""
