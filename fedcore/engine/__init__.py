"""The server's and the client's state machines. Events go in and effects come out; nothing here does I/O."""
