"""What moves the cells of docs/results.md that are far from the paper's.

    python scripts/differences.py CONFIG [DATA_DIR]

Each line changes one open choice. Nothing is tuned, so compare it with the first line.
"""

import sys
from pathlib import Path

import whiteout_jax as wj


def training(**keys):
    return {"training": keys}


SMALL_START = {"small initial weights": {"network": {"init_sd": 0.1}}}
SQUARED = {"squared loss": training(loss="brier")}
STRONG_DROPOUT = {"only_settings": "sigma 0.7", "only_methods": "dropout"}
# For each config: the cells to look at, and the changes to try.
STUDIES = {
    "simulated": (
        {
            "only_settings": "50-20-5",
            "only_methods": ["none", "additive whiteout"],
            "methods": {"additive whiteout": {"sigma2": 1.2}},
            "repetitions": 8,
        },
        {
            "small initial weights": {"network": {"init_sd": 0.15}},
            **SQUARED,
            "the paper's epochs": training(epochs=200_000),
            **{f"teacher {seed}": {"seed": seed} for seed in range(1, 5)},
        },
    ),
    "lsvt": (
        {
            "only_settings": "sigma 0.2",
            "only_methods": ["none", "shakeout", "multiplicative whiteout"],
            "repetitions": 2,
        },
        {
            **SMALL_START,
            **SQUARED,
            "five times the epochs": training(epochs=50_000),
            "strong dropout": STRONG_DROPOUT,
            "the same, for the paper's epochs": STRONG_DROPOUT | training(epochs=100_000),
        },
    ),
    "libras": (
        {
            "only_settings": ["n=60", "n=240"],
            "only_methods": ["none", "whiteout"],
            "methods": {"whiteout": {"sigma2": 0.1}},
            "repetitions": 4,
        },
        {
            **SQUARED,
            "the paper's epochs": training(epochs=200_000),
            "plain random draws": {"splits": {"stratify": False}},
            **SMALL_START,
        },
    ),
    "cifar10": (
        {"only_settings": "n=700", "only_methods": ["none", "dropout"], "repetitions": 1},
        {"the paper's epochs": training(epochs=200)},
    ),
}


def main(name, data_dir=None):
    common, variants = STUDIES[name]
    config = Path(__file__).parents[1] / f"configs/{name}.toml"
    for label, changes in {"as configured": {}, **variants}.items():
        result = wj.run_experiment(config, changes=common | changes, data_dir=data_dir)
        print(label, result.overview().to_string(), sep="\n", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
