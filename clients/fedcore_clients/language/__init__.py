"""The client app for text: a small transformer from scratch, or a Hugging Face causal model, with or without LoRA."""

from fedcore_clients.language.app import Language

__all__ = ["Language"]
