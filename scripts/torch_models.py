"""The CNN and the transformer of `workloads.py` in PyTorch, with additive whiteout on each layer.

Parameters are a flat list of weights and biases. `spread(w)` gives each unit's standard deviation,
and `draws` yields each layer's standard normals.
"""

import math

import torch
from torch.nn import functional


def layers(device, *shapes):
    params = []
    for shape in shapes:
        params.append(torch.randn(shape, device=device) / math.sqrt(math.prod(shape[1:])))
        params.append(torch.zeros(shape[0], device=device))
    return params


def dense(x, w, b, spread, draws):
    return torch.addcmul(functional.linear(x, w, b), spread(w), next(draws))


class Cnn:
    @staticmethod
    def laid_out(images):
        return images.permute(0, 3, 1, 2)

    @staticmethod
    def init(device):
        return layers(device, (8, 1, 3, 3), (16, 8, 3, 3), (10, 64))

    @staticmethod
    def draws(rows, device):
        maps = [torch.randn(rows, *shape, device=device) for shape in ((12, 12, 8), (4, 4, 16))]
        return [*map(Cnn.laid_out, maps), torch.randn(rows, 10, device=device)]

    @staticmethod
    def logits(params, x, spread, draws):
        for w, b in (params[0:2], params[2:4]):
            x = torch.addcmul(functional.conv2d(x, w, b), spread(w)[:, None, None], next(draws))
            x = functional.max_pool2d(x.relu(), 2)
        return dense(x.flatten(1), *params[4:], spread, draws)


class Transformer:
    TOKENS, WIDTH, HEADS = 16, 32, 2

    @staticmethod
    def laid_out(tokens):
        return tokens

    @classmethod
    def init(cls, device):
        w = cls.WIDTH
        norms = [fill(w, device=device) for fill in (torch.ones, torch.zeros) * 2]
        return norms + layers(device, (3 * w, w), (w, w), (4 * w, w), (w, 4 * w), (10, w))

    @classmethod
    def draws(cls, rows, device):
        shapes = [(cls.TOKENS, times * cls.WIDTH) for times in (3, 1, 4, 1)] + [(10,)]
        return [torch.randn(rows, *shape, device=device) for shape in shapes]

    @classmethod
    def logits(cls, params, x, spread, draws):
        norm1, norm2, joint, out, up, down, head = (params[i : i + 2] for i in range(0, 14, 2))

        def normed(x, scale, bias):
            return functional.layer_norm(x, (cls.WIDTH,)) * scale + bias

        joined = dense(normed(x, *norm1), *joint, spread, draws)
        query, key, value = joined.unflatten(-1, (3, cls.HEADS, -1)).permute(2, 0, 3, 1, 4)
        attention = (query @ key.mT / math.sqrt(query.shape[-1])).softmax(-1)
        x = x + dense((attention @ value).transpose(1, 2).flatten(2), *out, spread, draws)
        hidden = functional.gelu(dense(normed(x, *norm2), *up, spread, draws), approximate="tanh")
        x = x + dense(hidden, *down, spread, draws)
        return dense(x.mean(1), *head, spread, draws)


MODELS = {"cnn": Cnn, "transformer": Transformer}
