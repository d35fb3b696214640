"""In place of the search's own choices, setups that are drawn at random, with a switch at most steps."""

import random

from sweeper.options.budget import Budget
from sweeper.records.trainings import Trial
from sweeper.search.search import Neighbour, Search

FORMS = [
    ["batching=packed", "batching=packed", "batching=padded"],
    ["fusion=all", "fusion=none", "fusion=loss"],
    ["checkpointing=full", "checkpointing=partial", "checkpointing=none"],
]


def at_random(seed):
    """It lasts as long as the process. A switch is to a challenger, a new leader, the old one, or the script."""
    rng = random.Random(seed)

    def choose(search, steps_left):
        tuned, start = search.tuned, search.tuned.trials[0].choice
        if search._challenger and not search.trial.failure and rng.random() < 0.5:
            tuned.leader = search._challenger[0]
        search._challenger = None
        search.current = tuned.leader
        if rng.random() < 0.8:
            choice = start.with_named(*map(rng.choice, FORMS)).with_option("budget", Budget(rng.randint(20, 200)))
            if not choice.setup.packed:
                choice = choice.with_named("attention=sdpa")
            choice = choice if rng.random() < 0.75 else None
            tuned.trials.append(Trial(choice, parent=tuned.leader))
            search.current = len(tuned.trials) - 1
            search._challenger = search.current, Neighbour(choice, 1, 0)
        print(f"step {len(search._tokens) + 1} is under {search.trial.choice and search.trial.choice.overrides}")

    Search._choose = choose
