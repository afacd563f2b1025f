from fedcore.api import Local


def effective_steps(local: Local) -> float:
    """How many plain steps a round is worth: ‖a‖₁ of Wang et al. (2020), since momentum reuses each gradient."""
    rho = local.momentum
    return (local.steps - rho * (1 - rho**local.steps) / (1 - rho)) / (1 - rho)
