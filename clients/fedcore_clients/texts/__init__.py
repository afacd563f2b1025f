"""Private. Reads text as people save it. It knows nothing of models, and does not import torch."""
