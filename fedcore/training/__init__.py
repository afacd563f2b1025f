"""Training as anyone would do it. It decides nothing about what leaves a client: `trusted` bounds what it gives."""
