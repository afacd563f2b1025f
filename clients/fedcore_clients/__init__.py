"""The built-in client apps. Each is an ordinary plugin.

Only `tabular.Tabular`, `images.Images` and `language.Language` are public, with their options and hooks.
"""
