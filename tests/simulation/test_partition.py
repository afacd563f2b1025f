import pytest
import torch
from torch.utils.data import TensorDataset

from fedcore.api.simulation import Simulation
from fedcore.simulation.partition import deal
from fedcore.trusted.examples import Examples

LABELS = torch.arange(1000) % 10
KINDS = ["iid", "dirichlet", "shards"]


def hands(partition, seed=0, units=None, targets=LABELS, **options):
    examples = Examples(TensorDataset(torch.zeros(1000, 1), targets), torch.arange(1000), units)
    dealt = deal(examples, Simulation(partition=partition, clients=10, **options), seed)
    return [hand.rows.tolist() for hand in dealt.values()]


@pytest.mark.parametrize("partition", KINDS)
def test_every_row_goes_to_exactly_one_client_as_the_seed_says(partition):
    dealt = hands(partition)
    assert sorted(row for hand in dealt for row in hand) == list(range(1000))
    assert len(dealt) == 10 and all(dealt)
    assert dealt == hands(partition) != hands(partition, seed=1)


@pytest.mark.parametrize("partition", KINDS)
def test_a_persons_rows_stay_together(partition):
    dealt = hands(partition, units=[str(row % 250) for row in range(1000)])
    assert sum(len({row % 250 for row in hand}) for hand in dealt) == 250


def test_iid_clients_are_of_one_size():
    assert {len(hand) for hand in hands("iid")} == {100}


def test_shards_give_a_client_at_most_two_classes():
    assert max(len(LABELS[hand].unique()) for hand in hands("shards")) == 2


def test_shards_of_a_continuous_target_give_a_client_at_most_two_deciles():
    assert max(len({row // 100 for row in hand}) for hand in hands("shards", targets=torch.arange(1000.0))) == 2


def test_a_smaller_alpha_gives_clients_more_of_one_class():
    def share_of_commonest(alpha):
        return sum(LABELS[hand].bincount().max() / len(hand) for hand in hands("dirichlet", alpha=alpha)) / 10

    assert share_of_commonest(0.05) > 0.5
    assert share_of_commonest(1000) < 0.13
