"""Drafters that know the answer."""

import genloop


def forks_around(text):
    """Proposes a tree with three nodes at each depth. The middle one goes on with `text`, and has the next three."""

    def propose(tokens, limit):
        nodes, parents = [], []
        for depth, token in enumerate(text[len(tokens) :]):
            nodes += [token ^ 1, token, token ^ 2]
            parents += [max(3 * depth - 2, -1)] * 3
        return genloop.Draft(nodes[:limit], parents[:limit])

    return propose
