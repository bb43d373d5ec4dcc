"""The moves of `pgas` on parameters. Each leaves p(x, v, θ | y) invariant."""
