"""Messages, states and tensors as bytes, and in fewer of them."""
