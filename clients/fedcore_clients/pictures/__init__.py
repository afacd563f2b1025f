"""Private. Reads images as people save them. It knows nothing of models, and does not import torch."""
