"""A release knew no named tokens, so all that it leaves belongs to the farm's own."""

from compatibility.farms import WITH_ORIGINS
from compatibility.releases import CHECKOUT
from compatibility.twins import Single

from teams import Team

pytest_plugins = ["compatibility.fixtures"]


def test_a_releases_leases_and_workers_stay_with_the_farms_own_token(
    release, serve_version, old_trainer, until_the_end
):
    farm = serve_version(release, "--reuse", *WITH_ORIGINS)
    env = until_the_end(old_trainer.new(Single, farm.address))
    env.play(4)
    farm.upgrade(CHECKOUT)
    ci, (worker,) = Team(farm, "ci", "--max-workers", 1), farm.held()
    assert worker["token"] == "" and ci.status()["workers"] == []
    assert ci.call("release", id=worker["lease"]) is False
    env.play(4)

    assert farm.call("release", worker["lease"]) is True
    # A release's client needs no change.
    assert until_the_end(old_trainer.new(Single, ci.address)).play(8) == 1
    assert farm.versions_held() == {CHECKOUT}  # a release's worker would not keep to the token's rights
