"""The sweep of `bench_sweep.py` in PyTorch, from the paper's algorithm to the best we can write.

Each peer takes a workload and returns `advance(steps)`, which trains all of its networks.
"""

import concurrent.futures
import itertools

import torch
from torch._inductor.codegen.cpp import CppScheduling

RATE, MOMENTUM, EPS = 0.2, 0.5, 1e-3
FUSE_OUTER = CppScheduling.can_fuse_vertical_outer_loop


def variance(w, sigma2, lam, gamma):
    """The noise variance v(w). As in whiteout_jax, a grid with γ = 1 needs no power."""
    base = w * w + EPS**2
    return sigma2 * (base.rsqrt() if gamma is None else torch.exp(-gamma / 2 * base.log())) + lam


def settings_of(work, device, members=slice(None)):
    columns = [torch.tensor(c[members], dtype=torch.float32, device=device) for c in work.columns()]
    sigma2, lam, gamma = (column[:, None, None] for column in columns)
    return sigma2, lam, gamma if work.varies_gamma else None


def batches(work, device):
    x, y = (torch.as_tensor(a[: work.rows], device=device) for a in work.data())
    y = torch.nn.functional.one_hot(y, work.sizes[-1]).float()
    if not work.batch_size:
        yield from itertools.repeat((x, y, x.T.contiguous(), y.T.contiguous()))
    while True:
        for rows in torch.randperm(work.rows, device=device).split(work.batch_size):
            yield x[rows], y[rows], x[rows].T.contiguous(), y[rows].T.contiguous()


def literal(work, device):
    """One network at a time, one normal per example and connection. Trains a single network."""
    layers = [torch.nn.Linear(a, b, device=device) for a, b in itertools.pairwise(work.sizes)]
    optimizer = torch.optim.SGD([p for f in layers for p in f.parameters()], RATE, MOMENTUM)
    setting = [None if s is None else s[0] for s in settings_of(work, device)]
    source = batches(work, device)

    def advance(steps):
        for x, y, _, _ in itertools.islice(source, steps):
            w = layers[0].weight
            e = variance(w, *setting).sqrt() * torch.randn(len(x), *w.shape, device=device)
            noisy = x[:, None] * (1 + e) if work.mode == "multiplicative" else x[:, None] + e
            u = (noisy * w).sum(-1) + layers[0].bias
            for layer in layers[1:]:
                u = layer(u.sigmoid())
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(u, y).backward()
            optimizer.step()

    return advance


def batched(work, device):
    """One normal per pre-activation, and all networks in batched products."""
    count, pairs = work.networks, list(itertools.pairwise(work.sizes))
    ws = [(torch.randn(count, a, b, device=device) / a**0.5).requires_grad_() for a, b in pairs]
    bs = [torch.zeros(count, 1, b, device=device, requires_grad=True) for _, b in pairs]
    optimizer = torch.optim.SGD(ws + bs, RATE, MOMENTUM, fused=True)
    setting, source = settings_of(work, device), batches(work, device)

    def advance(steps):
        for x, y, _, _ in itertools.islice(source, steps):
            phi = ws[0] ** 2 * variance(ws[0], *setting)
            spread = ((x * x) @ phi if work.mode == "multiplicative" else phi.sum(1, True)).sqrt()
            u = x @ ws[0] + bs[0]
            u = u + spread * torch.randn_like(u)
            for w, b in zip(ws[1:], bs[1:], strict=True):
                u = torch.baddbmm(b, u.sigmoid(), w)
            optimizer.zero_grad()
            (-(u.log_softmax(-1) * y).sum() / len(x)).backward()
            optimizer.step()

    return advance


def forward(ws, bs, setting, x, z, multiplicative):
    v = variance(ws[0], *setting)
    phi = ws[0] * ws[0] * v
    spread = (phi @ (x * x) if multiplicative else phi.sum(2, True)).sqrt()
    u, hidden = torch.addcmul(ws[0] @ x, spread, z) + bs[0], []
    for w, b in zip(ws[1:], bs[1:], strict=True):
        hidden.append(u.sigmoid())
        u = torch.baddbmm(b, w, hidden[-1])
    return u, hidden, v, spread


def loss(ws, bs, setting, x, y, z, multiplicative):
    return (
        -(forward(ws, bs, setting, x, z, multiplicative)[0].log_softmax(1) * y).sum() / y.shape[1]
    )


@torch.no_grad()
def gradients_by_hand(ws, bs, setting, x, y, z, multiplicative):
    u, hidden, v, spread = forward(ws, bs, setting, x, z, multiplicative)
    du, dws, dbs = (u.softmax(1) - y) / y.shape[1], [], []
    for w, h in zip(ws[:0:-1], hidden[::-1], strict=True):
        dws.append(du @ h.mT)
        dbs.append(du.sum(2, True))
        du = torch.ops.aten.sigmoid_backward(w.mT @ du, h)
    dphi = (du * z / spread) @ (x * x).T if multiplicative else (du * z).sum(2, True) / spread
    _, lam, gamma = setting
    square = ws[0] * ws[0]
    slope = v - (v - lam) * (0.5 if gamma is None else gamma / 2) * square / (square + EPS**2)
    dws.append(torch.addcmul(du @ x.T, dphi, ws[0] * slope))
    return [*dws[::-1], du.sum(2, True), *dbs[::-1]]


@torch.no_grad()
def descend(params, velocities, gradients):
    for param, velocity, gradient in zip(params, velocities, gradients, strict=True):
        torch.add(gradient, velocity, alpha=MOMENTUM, out=velocity)
        param.sub_(velocity, alpha=RATE)


def step_by_hand(ws, bs, velocities, *args):
    descend(ws + bs, velocities, gradients_by_hand(ws, bs, *args))


def tuned(work, device, *, by_hand, compiled, chunks):
    """Batched, with draws shared by all networks, units x examples, and a chunk per thread."""
    mode = "reduce-overhead" if device == "cuda" else None  # CUDA graphs.
    function = step_by_hand if by_hand else loss
    if compiled:
        torch.compiler.reset()
        # This one fusion crashes PyTorch 2.13 on the hand-written gradient.
        CppScheduling.can_fuse_vertical_outer_loop = (lambda *_: False) if by_hand else FUSE_OUTER
        options = None if mode else {"cpp_wrapper": by_hand}
        function = torch.compile(function, mode=mode, dynamic=False, options=options)
    pairs, count = list(itertools.pairwise(work.sizes)), work.networks // chunks

    def chunk(index):
        ws = [torch.randn(count, b, a, device=device) / a**0.5 for a, b in pairs]
        bs = [torch.zeros(count, b, 1, device=device) for _, b in pairs]
        velocities = [torch.zeros_like(p.requires_grad_(not by_hand)) for p in ws + bs]
        for tensor in ws + bs + velocities if mode else ():
            torch._dynamo.mark_static_address(tensor)
        setting = settings_of(work, device, slice(index * count, (index + 1) * count))
        source = batches(work, device)

        def advance(steps):
            for _, _, x, y in itertools.islice(source, steps):
                z = torch.randn(work.sizes[1], x.shape[1], device=device)
                args = (setting, x, y, z, work.mode == "multiplicative")
                if by_hand:
                    function(ws, bs, velocities, *args)
                else:
                    descend(
                        ws + bs, velocities, torch.autograd.grad(function(ws, bs, *args), ws + bs)
                    )

        advance(work.steps_per_epoch)  # Compiles, in this thread.
        return advance

    cores = torch.get_num_threads()
    torch.set_num_threads(1 if chunks > 1 else cores)
    parts = [chunk(index) for index in range(chunks)]
    torch.set_num_threads(cores)

    def advance(steps):
        if chunks == 1:
            return parts[0](steps)
        torch.set_num_threads(1)
        with concurrent.futures.ThreadPoolExecutor(cores) as pool:
            list(pool.map(lambda part: part(steps), parts))
        torch.set_num_threads(cores)

    return advance
