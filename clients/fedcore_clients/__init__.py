"""The built-in client apps. Each is an ordinary plugin."""
