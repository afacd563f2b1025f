"""The built-in algorithms. The core finds them through entry points, as it does any other."""
