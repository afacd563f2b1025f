"""An algorithm that predicts no label, written with the public names alone."""

import torch

from fedcore.api import Algorithm, Histogram, Outer, Query, State, Table, Total


class Kmeans(Algorithm):
    """Lloyd's k-means on numeric columns, each scaled from -1 to 1 by its agreed range."""

    k: int = 3

    def queries(self):
        width = len(self.job.app.features())
        sums = {"count": Histogram(size=self.k), "sum": Total(size=self.k * width, bound=width**0.5)}
        return {"assign": Query(self.assign, sums, purpose="give the size and mean of each cluster")}

    def init(self, start):
        return State(start or {"centres": torch.rand(self.k, len(self.job.app.features())).double() - 0.5})

    def assign(self, given, inputs, targets):
        nearest = self.predict(given.model, inputs)["prediction"]
        return {"count": nearest, "sum": Outer(torch.eye(self.k).double()[nearest], self.scaled(inputs))}

    def update(self, state, query, totals):
        count = totals.sums["count"][:, None]
        enough = count >= max(1, totals.min_cell, 3 * totals.noise["count"])
        means = (totals.sums["sum"].reshape(self.k, -1) / count).clamp(-1, 1)
        centres = torch.where(enough, means, state.model["centres"])
        return State({"centres": centres}, measures={"shift": float((centres - state.model["centres"]).norm())})

    def predict(self, model, inputs):
        distance, nearest = (self.scaled(inputs)[:, None] - model["centres"]).square().sum(2).min(1)
        return {"prediction": nearest, "squared_distance": distance}

    def metrics(self, private):
        return {"inertia": Total(lambda columns, targets: columns["squared_distance"], bound=1.0)}

    def exhibits(self, state, totals):
        return [Table(title="Centres", columns=list(self.job.app.features()), rows=state.model["centres"].tolist())]

    def scaled(self, inputs):
        low, high = torch.tensor([feature.range for feature in self.job.app.features().values()]).double().T
        return (2 * (inputs - low) / (high - low) - 1).nan_to_num()
