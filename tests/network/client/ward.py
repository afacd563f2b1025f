"""A team's own client app. It fails, quoting a cell, on a table that has one marked FAULT."""

import re

from fedcore_clients.tabular.app import Tabular

_faults = []


class Ward(Tabular):
    def load(self, path):
        _faults.extend(re.findall(r"FAULT[^,\n]*", path.read_text()))
        return super().load(path)

    def loss(self, outputs, targets):
        if _faults and len(targets) > 4:  # The made-up examples of a rehearsal pass.
            raise ValueError(f"cannot score {_faults[0]}")
        return super().loss(outputs, targets)
