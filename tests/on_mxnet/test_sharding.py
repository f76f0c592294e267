"""`DistributedTrainer(shard_state=True)` against one process on the joined batch."""

import pickle

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon

import engine.mxnet as hvd
from on_mxnet.networks import ROWS, assert_trained_alike, backward, batch, network, train


def trainers(net, alone, name="adam", **options):
    def settings():
        return {"learning_rate": 0.05, "wd": 0.01, "lr_scheduler": mx.lr_scheduler.FactorScheduler(1, 0.8)}

    sharded = hvd.DistributedTrainer(net.collect_params(), name, settings(), shard_state=True, **options)
    return sharded, gluon.Trainer(alone.collect_params(), name, settings(), kvstore=None)


@pytest.mark.parametrize(("name", "options"), [("adam", {}), ("lamb", {"num_groups": 2}), ("lars", {})])
def test_training_equals_one_process(trio, name, options):
    @trio.run
    def _(rank, size):
        net, alone = network(0), network(0)
        sharded, plain = trainers(net, alone, name, **options)
        train(net, sharded, [rank])
        train(alone, plain, range(size))
        assert_trained_alike(net, alone)
        holders = hvd.allgather_object(list(sharded._updaters[0].states))
        assert sorted(np.concatenate(holders)) == list(range(8)) and all(holders)


@pytest.mark.parametrize("way", ["clipping", "adding", "stale"])
def test_clipping_accumulation_and_unused_parameters(trio, way):
    @trio.run
    def _(rank, size):
        net, alone = network(0), network(0)
        for model, trainer, ranks in zip(
            (net, alone), trainers(net, alone), ([rank], range(size)), strict=True
        ):
            parameters = list(model.collect_params().values())
            for each in parameters:
                each.grad_req = "add" if way == "adding" else "write"
            for step in range(3):
                backward(batch(step, ranks), model[0] if way == "stale" and step == 1 else model)
                if way == "clipping":
                    trainer.allreduce_grads()
                    gluon.utils.clip_global_norm([each.grad() for each in parameters], 0.1 * len(ranks))
                    trainer.update(ROWS * len(ranks))
                else:
                    trainer.step(ROWS * len(ranks), ignore_stale_grad=True)
        assert_trained_alike(net, alone)


def test_checkpoints_go_between_any_numbers_of_ranks_and_a_plain_trainer(pair, trio, tmp_path):
    def stage(rank, size, first):
        net, alone = network(0), network(0)
        sharded, plain = trainers(net, alone)
        if not first:
            for model, trainer in ((net, sharded), (alone, plain)):
                model.load_parameters(str(tmp_path / "weights"))
                trainer.load_states(str(tmp_path / "states"))
        train(net, sharded, [rank])
        train(alone, plain, range(size))
        assert_trained_alike(net, alone)
        full = hvd.full_state_dict(sharded, root_rank=0)
        assert (full is None) == (rank > 0)
        if rank == 0:
            for ours, theirs in zip(
                pickle.loads(full)[0].values(), plain._updaters[0].states.values(), strict=True
            ):
                np.testing.assert_allclose(ours[0].asnumpy(), theirs[0].asnumpy(), atol=1e-5)
            (tmp_path / "states").write_bytes(full)
            net.save_parameters(str(tmp_path / "weights"))

    trio.run(lambda rank, size: stage(rank, size, True))
    pair.run(lambda rank, size: stage(rank, size, False))


def test_what_cannot_work_or_be_loaded_is_refused(trio, tmp_path):
    @trio.run
    def _(rank, size):
        net, alone = network(0), network(0)
        with pytest.raises(ValueError, match="shard_state=True cannot work with Nadam"):
            trainers(net, alone, "nadam")
        sharded, plain = trainers(net, alone)
        train(net, sharded, [rank])
        with pytest.warns(UserWarning, match="only this rank's share"):
            sharded.save_states(path := str(tmp_path / str(rank)))
        for trainer in (sharded, plain):
            with pytest.raises(ValueError, match=rf"share of rank {rank} of 3; call full_state_dict\(\)"):
                trainer.load_states(path)

        full, (fresh, _) = hvd.full_state_dict(sharded), trainers(net, alone)
        if rank == 0:
            fresh.load_state_dict(full)
        with pytest.raises(mx.MXNetError, match="only some ranks have loaded"):
            train(net, fresh, [rank])
        mx.nd.waitall()
