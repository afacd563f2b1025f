import pytest

from fedcore import Job
from fedcore_strategies import FedAvgM
from tests.support.toy import Toy


class Uncorrected(FedAvgM):
    def corect(self, grads, params, local): ...


class Unscored(Toy):
    def summarise(self, totals): ...


class Helped(Toy):
    def read(self, path): ...

    def statistic(self): ...

    @property
    def spread(self):
        return self.statistic()

    def load(self, path):
        return [self.read(each) for each in path.iterdir()]


def test_a_misspelt_hook_is_refused_beside_hooks_that_are_right():
    with pytest.raises(ValueError, match=r'Uncorrected defines "corect".*Did you mean "correct"\?'):
        Job(app=Toy(), strategy=Uncorrected())
    with pytest.raises(ValueError, match=r'Unscored defines "summarise".*Did you mean "summarize"\?'):
        Job(app=Unscored())


def test_a_helper_that_the_plugin_calls_may_be_named_much_like_a_hook():
    assert isinstance(Job(app=Helped()).app, Helped)
