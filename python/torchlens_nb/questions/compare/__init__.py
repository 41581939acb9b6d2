"""Two recordings -> what differs. Start at `diff`, which chooses between two ways to pair ops.

By structure, `match` pairs ops by their code and `changes` reads the pairs. By values, `pairing`
pairs ops by what they computed and `divergence` finds where the runs part for good.
"""
