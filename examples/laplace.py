"""Table II with one more method: python examples/laplace.py [SCALE [FOLDER]]"""

import sys
from pathlib import Path

import jax

import whiteout_jax as wj


def laplace(key, shape):
    return jax.random.laplace(key, shape) / 2**0.5  # Of variance 1.


def main(scale="quick", out="laplace", changes=None):
    noises = [wj.PerConnection(wj.Whiteout(s, s), laplace) for s in (0.05, 0.15, 0.4, 1.2, 3.0)]
    config = Path(__file__).parents[1] / "configs/simulated.toml"
    options = {"scale": scale, "changes": changes, "directory": Path(out, "sweeps")}
    result = wj.run_experiment(config, methods={"Laplace": noises}, **options)
    wj.write_report(result, out)
    print(result.gains.query("method == 'Laplace'").dropna(axis=1).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
