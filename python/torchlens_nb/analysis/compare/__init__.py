"""Two recordings -> what differs: `match` pairs ops, `changes` and `values` read the pairs."""
