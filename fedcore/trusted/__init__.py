"""What a hospital must trust: all that decides what leaves a client. It imports none of the server's code."""
