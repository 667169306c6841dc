"""Plays groups of rollouts that each start from one mid-episode state, as GRPO-style training needs.

python examples/grouped_rollouts.py [ADDRESS]

A farm at ADDRESS needs --allow-code, and at least --group + 1 workers for each of the --at-once problems.
"""

import argparse
import asyncio
import random
import statistics

import farm
import farm_client


class GuessTheNumber:
    """A text game. Its secret comes from the global generator, of which each episode has its own."""

    def reset(self, seed=None):
        random.seed(seed)
        self.secret, self.turns = random.randint(1, 100), 0
        return "Guess my number, from 1 to 100.", {}

    def step(self, action):
        self.turns += 1
        if (guess := int(action)) == self.secret:
            return f"correct: {guess}", 1 / self.turns, True, False, {}
        return f"{'above' if self.secret > guess else 'below'} {guess}", 0.0, False, False, {}


async def agent(transcript, generator):
    """In place of a language model: it takes a while, and samples a reply that fits the transcript."""
    await asyncio.sleep(generator.uniform(0, 0.02))
    hints = [line.split() for line in transcript[1:]]
    low = max((int(number) for word, number in hints if word == "above"), default=0)
    high = min((int(number) for word, number in hints if word == "below"), default=101)
    return str(generator.randint(low + 1, high - 1))


async def rollout(env, transcript, generator):
    """Plays a copy to its end, and closes it. Returns its last message and its reward."""
    async with env:
        transcript, terminated = list(transcript), False
        while not terminated:
            text, reward, terminated, _, _ = await env.step(await agent(transcript, generator))
            transcript.append(text)
        return text, reward


async def group(address, problem, size, at_once):
    async with at_once, await farm_client.aio.make(GuessTheNumber, address, on_crash="replay") as env:
        prompt, _ = await env.reset(seed=problem)
        hint, _, solved, _, _ = await env.step("50")  # the opening that the whole group shares
        if solved:
            return
        twins = await env.fork(size)
        generators = [random.Random(f"{problem} {number}") for number in range(size)]
        results = await asyncio.gather(*map(rollout, twins, [[prompt, hint]] * size, generators))
    endings, rewards = zip(*results, strict=True)
    advantages = " ".join(f"{reward - statistics.mean(rewards):+.3f}" for reward in rewards)
    print(f"problem {problem}, from {hint!r} to {sorted(set(endings))}: advantages {advantages}")


async def main(address, args):
    at_once = asyncio.Semaphore(args.at_once)  # or the originals could fill the farm, and none could fork
    await asyncio.gather(*(group(address, number, args.group, at_once) for number in range(args.problems)))


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("address", nargs="?", help="default: an embedded farm")
parser.add_argument("--problems", type=int, default=12)
parser.add_argument("--group", type=int, default=8, help="rollouts of each problem")
parser.add_argument("--at-once", type=int, default=4, help="problems that are played at the same time")
args = parser.parse_args()
asyncio.run(main(args.address or farm.local(workers=args.at_once * (args.group + 1)).address, args))
