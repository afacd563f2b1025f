"""The works of the simulation benchmarks, and a module for each way of running them."""

import os
import sys
from pathlib import Path

# Flower reads these as it is imported, and pfl would take a GPU.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", PFL_PYTORCH_DEVICE="cpu")
os.environ["FEDCORE_DEVICE"] = "cpu"
# `make bench` installs pfl here. The folder comes last, so that it hides no package of the environment.
sys.path.append(str(Path(__file__).resolve().parents[3] / "build" / "peers"))
