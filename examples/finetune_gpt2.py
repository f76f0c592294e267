"""Fine-tune DistilGPT2 on a text file, with accumulation, clipping and resuming.

    pip install transformers
    engine run -np 2 python examples/finetune_gpt2.py book.txt --checkpoint book.pt

The batch is the same at any number of ranks, and so are the losses. Run it again to resume, with or
without --shard-state.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import engine.torch as hvd

CHECKPOINT_VERSION = 1

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path, help="a UTF-8 file")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--checkpoint", type=Path, help="resumed from if it exists, and saved to")
parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
parser.add_argument("--steps", type=int, default=100, help="in all, with those before a resumption")
parser.add_argument("--batch", type=int, default=8, help="passages in a step, over all ranks and passes")
parser.add_argument("--passes", type=int, default=2, help="backward passes in a step")
parser.add_argument("--length", type=int, default=128, help="tokens in a passage")
parser.add_argument("--shard-state", action="store_true", help="keep 1/n of the optimizer's state on a rank")
options = parser.parse_args()

hvd.init()
if min(options.save_every, options.batch, options.passes, options.length - 1) < 1:
    parser.error("--save-every, --batch and --passes must be at least 1, and --length at least 2")
if options.batch % (hvd.size() * options.passes):
    parser.error(f"--batch must be a multiple of {hvd.size()} ranks times {options.passes} passes")
try:
    text = options.text.read_text(encoding="utf-8-sig")
except (OSError, UnicodeDecodeError) as error:
    parser.error(f"{options.text} cannot be read: {error}")
tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text, verbose=False)["input_ids"])
if len(tokens) < options.length:
    parser.error(f"{options.text} has {len(tokens)} tokens, fewer than --length")

device = torch.device("cuda", hvd.local_rank()) if torch.cuda.is_available() else torch.device("cpu")
model = AutoModelForCausalLM.from_pretrained(options.model).to(device)
model.eval()  # no dropout, which would differ with the number of ranks
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, weight_decay=0.01, fused=True)

first_step = 0
if hvd.rank() == 0 and options.checkpoint and options.checkpoint.exists():
    saved = torch.load(options.checkpoint, map_location="cpu", mmap=True)
    if saved.get("version") != CHECKPOINT_VERSION:
        parser.error(f"{options.checkpoint} is not a checkpoint of this program")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first_step = saved["steps"]
first_step = hvd.broadcast_object(first_step)
optimizer = hvd.DistributedOptimizer(
    optimizer,
    model.named_parameters(),
    backward_passes_per_step=options.passes,
    shard_state=options.shard_state,
)
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
hvd.broadcast_optimizer_state(optimizer, root_rank=0)


def save(steps: int) -> None:
    """All ranks call this. Rank 0 saves in one move, so that a crash leaves the last checkpoint whole."""
    state = {"model": model.state_dict(), "optimizer": hvd.full_state_dict(optimizer, root_rank=0)}
    if hvd.rank() != 0:
        return
    draft = options.checkpoint.with_name(options.checkpoint.name + ".draft")
    torch.save({"version": CHECKPOINT_VERSION, "steps": steps, **state}, draft)
    draft.replace(options.checkpoint)


passages = tokens.unfold(0, options.length, 1)
for step in range(first_step + 1, options.steps + 1):
    chosen = torch.randint(len(passages), (options.batch,), generator=torch.Generator().manual_seed(step))
    total = torch.zeros((), device=device)
    optimizer.zero_grad()
    for batch in passages[chosen.chunk(hvd.size())[hvd.rank()]].to(device).chunk(options.passes):
        loss = model(batch, labels=batch).loss / options.passes
        loss.backward()
        total += loss.detach()
    norm = optimizer.clip_grad_norm_(1.0)
    optimizer.step()

    total = hvd.allreduce(total, name="loss")
    if hvd.rank() == 0:
        print(f"step {step}: loss {total:.5f}, gradient norm {norm:.3f}")
    if options.checkpoint and (step % options.save_every == 0 or step == options.steps):
        save(step)
