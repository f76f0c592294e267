"""Train a GPT-2 on two hosts with a slow link, in float32, in int8 and by local steps. It makes namespaces.

python benchmarks/learning.py [--mbit 100] [--steps 600] [--every 50] [--text FILE] [--plot FILE] [METHOD ...]

The model has a token for each byte. The default text is the Python Software Foundation's language reference,
which comes with Python. Every twentieth passage is held out, and the loss on those is measured off the clock.
"""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch

import engine.torch as hvd

LENGTH, BATCH, REPORT_EVERY = 128, 8, 50  # a rank's batch is that many passages of that many bytes
METHODS = "float32", "int8", "local steps", "local steps in int8"
AVERAGED = "local steps, averaged"  # the outer optimizer is SGD with a rate of 1; it runs only if it is named
ALONE, GOAL = "no communication", 0.9
Curve = list[tuple[float, float]]  # the seconds of training so far, and the loss


def new_training(
    method: str, every: int, steps: int
) -> tuple[torch.nn.Module, Callable[[torch.Tensor], None]]:
    """Returns the model, and the function that takes a step on a batch."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    tokens = {"vocab_size": 256, "bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(n_positions=LENGTH, n_embd=192, n_layer=4, n_head=6, **tokens)).eval()
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, (0.9, 0.95), fused=True)
    compression = hvd.Compression.int8 if "int8" in method else hvd.Compression.none
    if method.startswith("local"):
        outer = functools.partial(torch.optim.SGD, lr=1.0) if method == AVERAGED else None
        optimizer = hvd.LocalStepsOptimizer(
            optimizer, model.named_parameters(), every, outer, compression=compression
        )
    elif method != ALONE:
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), compression)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 30, 1.05 - step / steps)
    )

    def take_step(batch: torch.Tensor) -> None:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
        schedule.step()

    return model, take_step


def loss_of(model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
    logits = model(batch).logits[:, :-1]
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


def passages_of(text: bytes) -> tuple[torch.Tensor, torch.Tensor]:
    """Those to train on, which start at every byte, and those that are held out."""
    passages = torch.tensor(list(text)).unfold(0, LENGTH, LENGTH)
    is_held = torch.arange(len(passages)) % 20 == 0
    return passages[~is_held].flatten().unfold(0, LENGTH, 1), passages[is_held][:192]


def timed(take_step: Callable[[torch.Tensor], None], passages: torch.Tensor, steps: range) -> float:
    hvd.barrier()
    start = time.perf_counter()
    for step in steps:
        random = torch.Generator().manual_seed(step * hvd.size() + hvd.rank())
        take_step(passages[torch.randint(len(passages), (BATCH,), generator=random)])
    return max(hvd.allgather_object(time.perf_counter() - start))


def learn(text: bytes, options: argparse.Namespace, method: str, rank: int, size: int) -> Curve:
    passages, held = passages_of(text)
    model, take_step = new_training(method, options.every, options.steps)
    curve, seconds = [], 0.0
    for first in range(0, options.steps, REPORT_EVERY):
        seconds += timed(take_step, passages, range(first, first + REPORT_EVERY))
        with torch.no_grad():
            curve.append((seconds, float(hvd.allreduce(loss_of(model, held.chunk(size)[rank])))))
    if len(set(hvd.allgather_object(sum(float(each.detach().sum()) for each in model.parameters())))) > 1:
        raise AssertionError(f"the ranks' weights differ after {method}")
    return curve


def throughputs(text: bytes, options: argparse.Namespace, rank: int, size: int) -> dict[str, float]:
    """As shares of that with no communication: the median over rounds, which the methods take in turn."""
    passages, _ = passages_of(text)
    takers = {each: new_training(each, options.every, 6 * options.every)[1] for each in (ALONE, *METHODS[2:])}
    rounds = [
        {name: timed(each, passages, range(options.every)) for name, each in takers.items()} for _ in range(6)
    ]
    return {name: statistics.median(each[ALONE] / each[name] for each in rounds[1:]) for name in METHODS[2:]}


def plot(curves: dict[str, Curve], options: argparse.Namespace) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    axes = (figure := Figure((7.5, 4), layout="constrained")).subplots()
    for (method, curve), marker in zip(curves.items(), "osD^v", strict=False):
        axes.plot(
            *zip(*curve, strict=True), marker=marker, markersize=4, label=f"{method}: {curve[-1][1]:.3f}"
        )
    title = f"{options.steps} steps of a small GPT-2 on 2 hosts at {options.mbit} Mbit/s"
    axes.set(xlabel="Wall time (s)", ylabel="Loss on held-out text (nats per byte)", title=title, xlim=0)
    axes.grid(alpha=0.3)
    axes.legend(title="Final loss")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(options.plot)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for flag, default in ("--mbit", 100), ("--steps", 600), ("--every", 50):
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("methods", nargs="*", metavar="METHOD", help="only these, and no throughputs")
    options = parser.parse_args()
    if unknown := set(options.methods) - {*METHODS, AVERAGED}:
        parser.error(f"choose from {[*METHODS, AVERAGED]}, not {unknown}")
    if options.steps % options.every or options.steps % REPORT_EVERY:
        parser.error(f"--steps must be a multiple of --every and of {REPORT_EVERY}")
    # The topics repeat each other's paragraphs, which must not be both trained on and held out.
    paragraphs = dict.fromkeys(part for each in topics.values() for part in each.split("\n\n"))
    text = options.text.read_bytes() if options.text else "\n\n".join(paragraphs).encode()
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.namespaces import Hosts
    from support.ranks import Job

    with Hosts(2) as hosts, Job(2, prefix=hosts.on, ENGINE_RENDEZVOUS=hosts.address(0)) as job:
        hosts.limit_rate(f"{options.mbit}mbit")
        print(f"{len(text)} bytes of text")
        curves = {}
        for method in options.methods or METHODS:
            curves[method] = job.run(functools.partial(learn, text, options, method), timeout=7200)[0]
            print(
                f"{method:<22}" + " ".join(f"{at:.0f} s: {loss:.3f}," for at, loss in curves[method]),
                flush=True,
            )
        shares = (
            [{}] if options.methods else job.run(functools.partial(throughputs, text, options), timeout=7200)
        )
        for method, share in shares[0].items():
            print(f"{method:<22}{share:.1%} of {ALONE} ({'goal' if share >= GOAL else 'MISSES'} {GOAL:.0%})")
    if options.plot:
        plot(curves, options)
