"""Runs Flower projects: whole, in one process, or their ClientApp as the client app of a job."""

import os
import sys

# Flower reads these as it is imported, and every module here is imported after this one.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
if _telemetry := sys.modules.get("flwr.supercore.telemetry"):
    vars(_telemetry)["FLWR_TELEMETRY_ENABLED"] = "0"
