from fedcore.api import Strategy


class FedAvg(Strategy):
    """Moves the model to the clients' mean, weighted by their rows (McMahan et al., 2017)."""
