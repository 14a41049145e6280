"""What moves the cells of docs/results.md that are far from the paper's.

    python scripts/differences.py CONFIG [DATA_DIR]

Each line changes one open choice. Nothing is tuned, so compare it with the first line.
"""

import sys
from pathlib import Path

import whiteout_jax as wj


def training(**keys):
    return {"training": keys}


SIMULATED = {
    "only_settings": "50-20-5",
    "only_methods": ["none", "additive whiteout"],
    "methods": {"additive whiteout": {"sigma2": 1.2}},
    "repetitions": 8,
}
STUDIES = {
    "simulated": (
        SIMULATED,
        {
            "small initial weights": {"network": {"init_sd": 0.15}},
            "squared loss": training(loss="brier"),
            "the paper's epochs": training(epochs=200_000),
            **{f"teacher {seed}": {"seed": seed} for seed in range(1, 5)},
        },
    ),
}


def main(name, data_dir=None):
    common, variants = STUDIES[name]
    config = Path(__file__).parents[1] / f"configs/{name}.toml"
    for label, changes in {"as configured": {}, **variants}.items():
        table = wj.run_experiment(config, changes=common | changes, data_dir=data_dir).table
        cells = (f"{row.method} {row.mean:.1f} ± {row.se:.1f}" for row in table.itertuples())
        print(f"{label}:", ", ".join(cells), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
