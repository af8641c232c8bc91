"""A seeded walk of the state machine's moves, all of them short, in a cache whose every size is shrunk.

The machine's own moves are mostly long, so they seldom meet several boundaries at once. Here a block is one strip, and
a few dozen tokens cross blocks, passes, tiers, snapshots and the reserve.
"""

import random

from genloop.model import parts_of
from genloop.sequence import state_of
from tests.support.machine import Sequences

_SIZES = {
    "genloop.kv.blocks.BLOCK": 16,
    "genloop.executor.packed.BLOCK": 16,
    "genloop.kv.rows._FIRST_CAPACITY": 16,
    "genloop.executor.cache_pools.FIRST_TIER": 16,
    "genloop.kv.cache._RESERVE_BYTES": 0,
    "genloop.kv.cache._RESERVE_TOKENS": 96,
    "genloop.kv.recurrent._MIN_SPACING": 16,
    "genloop.kv.recurrent.RECENT_SNAPSHOTS": 3,
    "genloop.core.planner.PASS_TOKENS": 7,
    "genloop.core.planner._PROMPT_BESIDE_TREE": 3,
    "genloop.core.planner._CHEAP_REPLAY": 2,
    "genloop.core.context._WORTH_WAITING": 4,
}
_MOST_SEQUENCES = 3
_MOVES_IN_A_ROUND = 30


def shrink_sizes(monkeypatch):
    """Comes before the model is loaded."""
    for name, size in _SIZES.items():
        monkeypatch.setattr(name, size)


def walk_short_moves(model, ways, tolerance, pictures=None, *, rounds, seed=0, around=(16, 32, 64)):
    """Each round begins near one of the lengths in `around`, and mixes steps with only a few other kinds of move.

    With all kinds at once, one of them soon resets whatever another has left stale.
    """
    rng = random.Random(seed)
    walk = _Walk(Sequences(model, ways, tolerance, pictures), rng)
    for _ in range(rounds):
        walk.start_near(rng.choice(around))
        usual = [walk.step, walk.step, walk.step, walk.rewind, rng.choice([walk.fork, walk.open_alike])]
        moves = usual + rng.sample(walk.other_moves(), rng.randint(1, 3))
        for _ in range(_MOVES_IN_A_ROUND):
            walk.make(rng.choice(moves))
        walk.machine.teardown()


class _Walk:
    """Its moves apply to the sequence at `index`, which changes only now and then."""

    def __init__(self, machine, rng):
        self.machine, self.rng = machine, rng
        self.index = 0
        self.boundary = 0

    def pick(self):
        return self.rng.randrange(1000)

    def count(self):
        return self.rng.choice([1, 1, 2, 2, 3, 5, 9, 17])

    def flip(self):
        return self.rng.random() < 0.5

    def several(self):
        return [self.index, *(self.pick() for _ in range(self.rng.randrange(3)))]

    def start_near(self, boundary):
        self.boundary = boundary
        self.machine.live.clear()
        self.machine.open(self.pick(), boundary - self.rng.randrange(3))
        self.machine.logits(0)

    def make(self, move):
        machine = self.machine
        if self.rng.random() < 0.25:
            self.index = self.pick()
        self.index %= len(machine.live)
        move()
        if len(machine.live) > _MOST_SEQUENCES:
            machine.drop(self.pick(), self.flip())
        machine.nothing_changes_by_itself()

    def step(self):
        self.machine.append(self.index, self.pick(), 1)
        self.machine.logits(self.index)

    def rewind(self):
        past_boundary = len(self.machine.pick(self.index)[1]) - self.boundary
        self.machine.rewind(self.index, max(past_boundary + self.rng.randint(-3, 2), 1), self.pick())

    def fork(self):
        self.machine.fork(self.index)

    def open_alike(self):
        self.machine.open_alike(self.index, self.count(), self.pick(), self.count() - 1, self.flip())

    def other_moves(self):
        machine, rng, pick, count = self.machine, self.rng, self.pick, self.count
        context = parts_of(machine.model).context
        moves = [
            lambda: machine.append(self.index, pick(), count()),
            lambda: machine.rewind(self.index, count(), pick()),
            lambda: machine.last_logits(self.index, count()),
            lambda: machine.logits_at(self.index, pick()),
            lambda: machine.hidden_states(self.index, pick(), count()),
            lambda: machine.score(self.index, pick(), count()),
            lambda: machine.score_choices([(index, count()) for index in self.several()], pick()),
            lambda: machine.batch([(index, count() - 1) for index in self.several()], pick()),
            lambda: machine.tree(self.index, pick(), count(), pick(), rng.randrange(3)),
            lambda: machine.batch_with_trees(self.several(), pick(), False, 8),
            lambda: machine.generate(self.index, pick(), rng.randint(1, 3), rng.choice(["chains", "trees"])),
            lambda: machine.engine([(index, rng.randrange(3), self.flip(), False) for index in self.several()], 120),
            lambda: machine.interrupt(self.index, pick(), count(), [rng.randrange(11)]),
            lambda: machine.save_and_restore(self.index),
            lambda: context.evict(state_of(machine.pick(self.index)[0])),
            context.trim,
            self.fork,
            self.open_alike,
        ]
        if machine.pictures:
            moves += [lambda: machine.show(self.index, rng.randrange(3), rng.randrange(13))] * 9
        return moves
