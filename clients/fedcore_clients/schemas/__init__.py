"""Private. The kinds of data that an owner can describe. None imports torch, so that joining is quick."""
