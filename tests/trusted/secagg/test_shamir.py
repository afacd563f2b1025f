from hypothesis import given
from hypothesis import strategies as st

from fedcore.trusted.secagg import shamir
from tests.support.rig import entropy_from, seeded

secrets = st.binary(min_size=32, max_size=32) | st.just(b"\xff" * 32)
point_lists = st.lists(st.integers(1, 10_000), min_size=2, max_size=12, unique=True)


@seeded
@given(secrets, point_lists, st.data())
def test_any_threshold_of_the_shares_gives_the_secret_and_one_fewer_does_not(secret, points, data):
    needed = data.draw(st.integers(2, len(points)))
    shares = dict(zip(points, shamir.split(secret, needed, points, entropy_from(secret, points)), strict=True))
    order = data.draw(st.permutations(points))
    for chosen in (order, order[:needed], order[: needed - 1]):
        combined = shamir.combine([shares[point] for point in chosen], shamir.lagrange_weights(chosen))
        assert (combined == secret) == (len(chosen) >= needed)


def test_shares_of_a_known_polynomial_combine_to_its_constant():
    # 1234 + 166x + 94x², at 2, 4 and 5.
    shares = [value.to_bytes(33) for value in (1942, 3402, 4414)]
    assert int.from_bytes(shamir.combine(shares, shamir.lagrange_weights([2, 4, 5]))) == 1234


def test_the_modulus_holds_every_secret_and_passes_fermats_test():
    assert 2**256 < shamir.PRIME < 256**shamir.SHARE_BYTES
    assert all(pow(base, shamir.PRIME - 1, shamir.PRIME) == 1 for base in range(2, 30))
