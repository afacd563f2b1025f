"""The client's state machine. It touches no socket, file or clock."""
