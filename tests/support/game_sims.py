"""A turn-based game that makes agents and spaces as it goes, and draws noise in `observe`."""

from pettingzoo.test.example_envs.generated_agents_env_cust_agentid_v0 import raw_env


class Seeded(raw_env):
    """PettingZoo's own leaves the spaces that it makes in mid-episode unseeded."""

    def add_type(self):
        kind = super().add_type()
        self._obs_spaces[kind].seed(int(self.np_random.integers(1000)))
        return kind


env = Seeded
