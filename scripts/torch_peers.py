"""The sweeps of `workloads.py` in PyTorch, from the paper's algorithm to the best we can write.

Each peer takes a workload and returns `advance(steps)`, which trains all of its networks.
"""

import concurrent.futures
import functools
import itertools

import torch
import torch_models
from torch._inductor.codegen.cpp import CppScheduling

RATE, MOMENTUM, EPS, TINY = 0.2, 0.5, 1e-3, 1e-30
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
            draws = torch.randn(1 if work.law == "per-weight" else len(x), *w.shape, device=device)
            e = variance(w, *setting).sqrt() * draws
            noisy = x[:, None] + e if work.law == "additive" else x[:, None] * (1 + e)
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
            if work.law == "per-weight":
                u = x @ (ws[0] + (phi + TINY).sqrt() * torch.randn_like(phi)) + bs[0]
            else:
                spread = (phi.sum(1, True) if work.law == "additive" else (x * x) @ phi).sqrt()
                u = x @ ws[0] + bs[0]
                u = u + spread * torch.randn_like(u)
            for w, b in zip(ws[1:], bs[1:], strict=True):
                u = torch.baddbmm(b, u.sigmoid(), w)
            optimizer.zero_grad()
            (-(u.log_softmax(-1) * y).sum() / len(x)).backward()
            optimizer.step()

    return advance


def forward(ws, bs, setting, x, z, law):
    v = variance(ws[0], *setting)
    phi = ws[0] * ws[0] * v
    if law == "per-weight":
        spread = (phi + TINY).sqrt()
        u = torch.addcmul(ws[0], spread, z) @ x + bs[0]
    else:
        spread = (phi.sum(2, True) if law == "additive" else phi @ (x * x)).sqrt()
        u = torch.addcmul(ws[0] @ x, spread, z) + bs[0]
    hidden = []
    for w, b in zip(ws[1:], bs[1:], strict=True):
        hidden.append(u.sigmoid())
        u = torch.baddbmm(b, w, hidden[-1])
    return u, hidden, v, spread


def loss(ws, bs, setting, x, y, z, law):
    return -(forward(ws, bs, setting, x, z, law)[0].log_softmax(1) * y).sum() / y.shape[1]


@torch.no_grad()
def gradients_by_hand(ws, bs, setting, x, y, z, law):
    u, hidden, v, spread = forward(ws, bs, setting, x, z, law)
    du, dws, dbs = (u.softmax(1) - y) / y.shape[1], [], []
    for w, h in zip(ws[:0:-1], hidden[::-1], strict=True):
        dws.append(du @ h.mT)
        dbs.append(du.sum(2, True))
        du = torch.ops.aten.sigmoid_backward(w.mT @ du, h)
    dw = du @ x.T
    if law == "per-weight":
        dphi = dw * z / spread
    elif law == "additive":
        dphi = (du * z).sum(2, True) / spread
    else:
        dphi = (du * z / spread) @ (x * x).T
    _, lam, gamma = setting
    square = ws[0] * ws[0]
    slope = v - (v - lam) * (0.5 if gamma is None else gamma / 2) * square / (square + EPS**2)
    dws.append(torch.addcmul(dw, dphi, ws[0] * slope))
    return [*dws[::-1], du.sum(2, True), *dbs[::-1]]


@torch.no_grad()
def descend(params, velocities, gradients, rate):
    for param, velocity, gradient in zip(params, velocities, gradients, strict=True):
        torch.add(gradient, velocity, alpha=MOMENTUM, out=velocity)
        param.sub_(velocity, alpha=rate)


def step_by_hand(ws, bs, velocities, *args):
    descend(ws + bs, velocities, gradients_by_hand(ws, bs, *args), RATE)


def graphed(step):
    """`step(x, y)` as a CUDA graph for each shape of batch, so that Python launches nothing."""
    graphs = {}

    def replay(x, y):
        if x.shape not in graphs:
            inputs, graph, stream = (
                (x.clone(), y.clone()),
                torch.cuda.CUDAGraph(),
                torch.cuda.Stream(),
            )
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):  # Compiles and warms up, as capturing requires.
                for _ in range(3):
                    step(*inputs)
            torch.cuda.current_stream().wait_stream(stream)
            with torch.cuda.graph(graph):
                step(*inputs)
            graphs[x.shape] = inputs, graph
        inputs, graph = graphs[x.shape]
        torch._foreach_copy_(inputs, (x, y))
        graph.replay()

    return replay


def tuned(work, device, *, by_hand, compiled, chunks):
    """Batched, with draws shared by all networks, units x examples, and a chunk per thread."""
    function = step_by_hand if by_hand else loss
    if compiled:
        torch.compiler.reset()
        # This one fusion crashes PyTorch 2.13 on the hand-written gradient.
        CppScheduling.can_fuse_vertical_outer_loop = (lambda *_: False) if by_hand else FUSE_OUTER
        options = {"cpp_wrapper": by_hand and device == "cpu"}
        function = torch.compile(function, dynamic=False, options=options)
    pairs, count = list(itertools.pairwise(work.sizes)), work.networks // chunks

    def chunk(index):
        ws = [torch.randn(count, b, a, device=device) / a**0.5 for a, b in pairs]
        bs = [torch.zeros(count, b, 1, device=device) for _, b in pairs]
        velocities = [torch.zeros_like(p.requires_grad_(not by_hand)) for p in ws + bs]
        setting = settings_of(work, device, slice(index * count, (index + 1) * count))
        source = batches(work, device)

        def step(x, y):
            draws = x.shape[0] if work.law == "per-weight" else x.shape[1]
            args = (setting, x, y, torch.randn(work.sizes[1], draws, device=device), work.law)
            if by_hand:
                function(ws, bs, velocities, *args)
            else:
                gradients = torch.autograd.grad(function(ws, bs, *args), ws + bs)
                descend(ws + bs, velocities, gradients, RATE)

        step = graphed(step) if device == "cuda" else step

        def advance(steps):
            for _, _, x, y in itertools.islice(source, steps):
                step(x, y)

        advance(work.steps_per_epoch)  # Compiles, in this thread.
        return advance

    return on_threads(chunk, chunks)


def converted(work, device, *, mapped, compiled, chunks):
    """The CNN or the transformer: one network after another, or all of a chunk under `vmap`."""
    model = torch_models.MODELS[work.model]

    def one_loss(params, sigma2, lam, x, y, draws):
        def spread(w):
            return (w * w * variance(w, sigma2, lam, None)).flatten(1).sum(1).sqrt()

        return torch.nn.functional.cross_entropy(model.logits(params, x, spread, iter(draws)), y)

    def total_loss(*args):
        return torch.vmap(one_loss, (0, 0, 0, None, None, None))(*args).sum()

    function = total_loss if mapped else one_loss
    if compiled:
        torch.compiler.reset()
        CppScheduling.can_fuse_vertical_outer_loop = FUSE_OUTER
        function = torch.compile(function, dynamic=False)
    count = work.networks // chunks
    x, y = (torch.as_tensor(a[: work.rows], device=device) for a in work.data())
    x = model.laid_out(x)

    def chunk(index):
        members = slice(index * count, (index + 1) * count)
        sigma2, lam = (column.flatten() for column in settings_of(work, device, members)[:2])
        groups = [(model.init(device), sigma2[i], lam[i]) for i in range(count)]
        if mapped:
            stacked = [torch.stack(same) for same in zip(*(g[0] for g in groups), strict=True)]
            groups = [(stacked, sigma2, lam)]
        velocities = [[torch.zeros_like(p.requires_grad_()) for p in group[0]] for group in groups]

        def step(x, y):
            draws = model.draws(len(x), device)  # Shared by all networks, as ours are.
            for group, velocity in zip(groups, velocities, strict=True):
                gradients = torch.autograd.grad(function(*group, x, y, draws), group[0])
                with torch.no_grad():
                    torch._foreach_mul_(velocity, MOMENTUM)
                    torch._foreach_add_(velocity, gradients)
                    torch._foreach_add_(group[0], velocity, alpha=-work.learning_rate)

        step = graphed(step) if device == "cuda" else step

        def advance(steps):
            for _ in range(steps // work.steps_per_epoch):
                for rows in torch.randperm(work.rows, device=device).split(work.batch_size):
                    step(x[rows], y[rows])

        advance(work.steps_per_epoch)
        return advance

    return on_threads(chunk, chunks)


def on_threads(chunk, chunks):
    """Runs one chunk on all the cores, or each of several on a core of its own."""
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


def peers_of(work):
    """Each peer by name, as a function that gives its number of networks and its `advance`."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cuda.matmul.allow_tf32 = True  # As JAX does by default.
    torch.backends.cudnn.benchmark = True  # As XLA tunes its convolutions.

    def prepare(peer, networks=work.networks, **options):
        advance = peer(work, device, **options)

        def advance_and_wait(steps):
            advance(steps)
            if device == "cuda":
                torch.cuda.synchronize()

        return networks, advance_and_wait

    peers = {}
    if work.is_dense:
        peers["literal"] = functools.partial(prepare, literal, networks=1)
        peers["batched"] = functools.partial(prepare, batched)
        kinds = {"autograd": {"by_hand": False}, "by hand": {"by_hand": True}}
    else:
        kinds = {"in turn": {"mapped": False}, "vmap": {"mapped": True}}
    splits = sorted({1, torch.get_num_threads()}) if device == "cpu" else [1]
    for kind, compiled, chunks in itertools.product(kinds, (False, True), splits):
        name = f"{kind}, {'compiled' if compiled else 'eager'}, {chunks} chunk(s)"
        options = {**kinds[kind], "compiled": compiled, "chunks": chunks}
        peers[name] = functools.partial(prepare, tuned if work.is_dense else converted, **options)
    return peers
