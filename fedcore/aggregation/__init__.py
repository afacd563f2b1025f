"""From a client's trained model to integers, and from their sum to the next model."""
