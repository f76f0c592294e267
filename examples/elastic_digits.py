"""Train on scikit-learn's handwritten digits, whichever ranks are lost on the way.

engine run -np 3 --min-np 1 python examples/elastic_digits.py --kill
"""

import os
import signal
import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import engine.torch as hvd

EPOCHS = 12
BATCH = 32  # for each rank

hvd.init()
is_doomed = "--kill" in sys.argv and hvd.rank() == 0

digits = load_digits()
images, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
is_test = torch.arange(len(images)) % 4 == 0
dataset = TensorDataset(images[~is_test], labels[~is_test])
sampler = hvd.elastic.ElasticSampler(dataset)

model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters(), 1e-2), model.named_parameters())


@hvd.elastic.run
def train(state: hvd.elastic.TorchState) -> None:
    if hvd.rank() == 0:
        print(f"Epoch {state.epoch}, sample {sampler.processed_num}: the job's size is {hvd.size()}")
    while state.epoch < EPOCHS:
        for index, (inputs, targets) in enumerate(DataLoader(dataset, BATCH, sampler=sampler)):
            if is_doomed and (state.epoch, index) == (3, 5):
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
            sampler.record_batch(index, BATCH)
            state.commit()
        state.epoch += 1
        sampler.set_epoch(state.epoch)
        state.commit()


train(hvd.elastic.TorchState(model, optimizer, sampler=sampler, epoch=0))
if hvd.rank() == 0:
    right = model(images[is_test]).argmax(1) == labels[is_test]
    print(f"Test accuracy: {right.float().mean():.1%} of {len(right)} images")
