"""Fine-tunes all-MiniLM-L6-v2 on 320 sentences: plain, with dropout, and with adaptive whiteout.

    pip install "transformers==4.57.*"
    pip download --no-deps --no-binary vaderSentiment vaderSentiment==3.3.2
    python examples/fine_tune_minilm.py vaderSentiment-3.3.2.tar.gz

The sentences come from product reviews (Hu and Liu, 2004). Hutto and Gilbert (2014) had each rated
by 20 people, and ship the ratings with the source of their package VADER. The task is to tell the
positive sentences from the negative ones. Every setting was fixed beforehand.
"""

import csv
import sys
import tarfile

import flax.linen as nn
import numpy as np
import optax
import pandas as pd
from sklearn.model_selection import GroupShuffleSplit
from transformers import AutoTokenizer, BertConfig, FlaxBertModel
from transformers.models.bert.modeling_flax_bert import FlaxBertModule

import whiteout_jax as wj

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TOKENS, TRAINING_ROWS, BATCH_SIZE, EPOCHS = 20, 320, 16, 3


def load_reviews(source):
    """The sentences with a clear sentiment, each with the number of its review."""
    inner = "vaderSentiment-3.3.2/additional_resources/hutto_ICWSM_2014.tar.gz"
    with tarfile.open(source) as package, tarfile.open(fileobj=package.extractfile(inner)) as data:
        ratings = data.extractfile("hutto_ICWSM_2014/amazonReviewSnippets_GroundTruth.txt")
        names = ["id", "rating", "text"]
        table = pd.read_csv(ratings, sep="\t", names=names, quoting=csv.QUOTE_NONE)
    table = table[table.rating.abs() >= 0.5].drop_duplicates("text")
    return table.assign(review=table.id.str.split("_").str[0])


def load_splits(source):
    """Training and validation rows. They come from different reviews, and no sentence is cut."""
    table = load_reviews(source)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    is_short = [len(ids) <= TOKENS for ids in tokenizer(list(table.text)).input_ids]
    table = table[is_short]
    tokens = tokenizer(list(table.text), padding=True, return_tensors="np").input_ids
    labels = (table.rating > 0).to_numpy(int)
    splitter = GroupShuffleSplit(1, test_size=0.5, random_state=0)
    train, validation = next(splitter.split(tokens, groups=table.review))
    train = np.random.default_rng(0).permutation(train)[:TRAINING_ROWS]
    return (tokens[train], labels[train]), (tokens[validation], labels[validation])


class Classifier(nn.Module):
    """BERT, the mean over its tokens, and a linear head. `sweep` sets `deterministic`."""

    config: BertConfig

    @nn.compact
    def __call__(self, tokens, deterministic=True):
        mask = tokens != self.config.pad_token_id
        bert = FlaxBertModule(self.config, add_pooling_layer=False, name="bert")
        hidden = bert(tokens, mask, deterministic=deterministic).last_hidden_state
        return nn.Dense(2, name="head")(hidden.mean(1, where=mask[..., None]))


def main(source, seeds=3):
    (x, y), validation = load_splits(source)
    pretrained = FlaxBertModel.from_pretrained(NAME)
    bert = {name: pretrained.params[name] for name in ("embeddings", "encoder")}
    pilot = {"params": {"bert": bert}}

    def build(setting, rngs):
        rate = float(setting.get("rate", 0.0))  # The config needs a Python number.
        rates = {"hidden_dropout_prob": rate, "attention_probs_dropout_prob": rate}
        model = Classifier(BertConfig.from_dict(pretrained.config.to_dict() | rates))
        head = nn.Dense(2).init(rngs.params(), np.zeros(model.config.hidden_size))["params"]
        if "sigma2" in setting:
            # Each weight gets the more noise, the smaller it was in the pretrained model.
            noise = wj.adaptive(pilot, setting["sigma2"], relative=True, mode="multiplicative")
            model = wj.convert_linen(model, noise, layers="bert/encoder")
        return model, {"params": {"bert": bert, "head": head}}

    # BERT's own rate, and a whiteout that `wj.noise_report` shows to add about as much variance.
    arms = {"plain": [{}], "dropout": [{"rate": 0.1}], "adaptive whiteout": [{"sigma2": 0.15}]}
    steps = EPOCHS * TRAINING_ROWS // BATCH_SIZE
    result = wj.sweep(
        build,
        arms,
        x,
        y,
        validation=validation,
        optimizer=optax.adamw(optax.warmup_cosine_decay_schedule(0, 1e-4, steps // 10, steps)),
        trainable=lambda path, variable: "embeddings" not in path,
        epochs=EPOCHS,
        batch_size=BATCH_SIZE,
        seeds=int(seeds),
        key=0,
    )
    commonest = max(validation[1].mean(), 1 - validation[1].mean())
    print(f"{len(validation[1])} validation sentences, {commonest:.1%} of them in one class")
    scores = result.metrics[["accuracy", "loss", "train_loss"]].to_dataframe()
    print(scores.groupby("arm")[["accuracy", "loss", "train_loss"]].agg(["mean", "sem"]).round(4))
    print(result.differences("adaptive whiteout").round(4))


if __name__ == "__main__":
    main(*sys.argv[1:])
