"""Everything that needs two processes, in one launch: `two_ranks FOLDER [--lightning]`."""

import json
import os
import sys
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from lightning_tricks.callbacks import AverageHistory, ElasticAveraging, GradientClipping
from tests.callbacks import toys
from tests.callbacks.discovered import NAMES, build, results
from tests.callbacks.scenarios import DDP, SCENARIOS, on_both_ranks, outcome, shard_in_order
from tests.callbacks.subjects import LIGHTNINGS, OURS
from tests.callbacks.test_history import assert_rebuilds
from tests.callbacks.test_side_by_side import check_against_separate_runs


class Sharded(toys.Toy):
    def configure_model(self):
        if not hasattr(self.net, "reshard"):
            for part in self.net[0], self.net:
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), batch_size=8, sync_dist=True)

    def on_validation_epoch_end(self):
        pass


def ddp_equals_one_process(name):
    """Two ranks with batches of 8 see what one process sees with batches of 16."""
    outcomes = []
    for data, options in (shard_in_order(), DDP), (single_loader(), {}):
        callback, root = build(name), f"{name}-{len(options)}-{0 if options else dist.get_rank()}"
        run = toys.fit(
            [callback, toys.every_epoch(root)], data=data, default_root_dir=root, **options
        )
        outcomes.append(results(run, callback))
    torch.testing.assert_close(*on_both_ranks(outcomes[0]))
    torch.testing.assert_close(*outcomes)


def elastic_workers_follow_the_formula(name):
    centre, workers = toys.Toy(), [toys.Toy(), toys.Toy()]
    optimizers = [toys.SGD(worker.parameters()) for worker in workers]
    for step in range(1, 7):
        for rank, (worker, optimizer) in enumerate(zip(workers, optimizers, strict=True)):
            rows = torch.arange(rank, 32, 2).view(2, 8)[1 - step % 2]
            optimizer.zero_grad()
            worker.loss((toys.X[rows], toys.Y[rows])).backward()
            optimizer.step()
        for middle, *own in zip(*(m.parameters() for m in (centre, *workers)), strict=True):
            pulls = [0.45 * (weights - middle).detach() * (step % 3 == 0) for weights in own]
            middle.data += sum(pulls)
            for weights, pull in zip(own, pulls, strict=True):
                weights.data -= pull
    run = toys.fit([callback := ElasticAveraging(3)], data=shard_in_order(), max_epochs=3, **DDP)
    assert callback.exchanges == 2
    torch.testing.assert_close(run.module.state_dict(), centre.state_dict())


def history_is_readable_on_both_ranks(folder):
    history = AverageHistory()
    options = {"data": shard_in_order(), "max_epochs": 20, "default_root_dir": folder}
    run = toys.fit([history], **options, **DDP)
    assert_rebuilds(history, run.recorder.batches)


def single_loader():
    return torch.utils.data.DataLoader(list(zip(toys.X, toys.Y, strict=True)), 16)


def sharding_equals_ddp(name, make):
    def fit(module, folder, ckpt_path=None, **options):
        callback = make()
        trainer = toys.make_trainer(
            callbacks=[callback, toys.every_epoch(folder)],
            enable_checkpointing=True,
            max_epochs=4,
            devices=2,
            default_root_dir=folder,
            **options,
        )
        trainer.fit(module(nn.BatchNorm1d), shard_in_order(), toys.loader(), ckpt_path=ckpt_path)
        getattr(trainer.lightning_module.net, "reshard", list)()
        return toys.weights(trainer.lightning_module), callback

    def strategy(**options):
        return pl.strategies.ModelParallelStrategy(2, 1, **options)

    expected, callback = fit(toys.Toy, f"{name}-ddp", strategy="ddp")
    for distributed in False, True:
        folder = f"{name}-sharded-{distributed}"
        sharded, twin = fit(
            Sharded, folder, strategy=strategy(save_distributed_checkpoint=distributed)
        )
        torch.testing.assert_close(sharded, expected, atol=1e-5, rtol=1e-5)
        resumed, _ = fit(
            Sharded, f"{folder}-resumed", f"{folder}/epoch=2.ckpt", strategy=strategy()
        )
        torch.testing.assert_close(resumed, expected, atol=1e-5, rtol=1e-5)
    saved = torch.load(f"{name}-sharded-False/epoch=3.ckpt")["state_dict"]
    torch.testing.assert_close(
        {key: saved[key].double() for key in expected}, expected, atol=1e-5, rtol=1e-5
    )
    if hasattr(callback, "sample"):
        torch.testing.assert_close(
            *(c.sample(torch.Generator()) for c in (callback, twin)), atol=1e-4, rtol=1e-4
        )


def main():
    os.chdir(sys.argv[1])
    dist.init_process_group("gloo")
    subjects = OURS | (LIGHTNINGS if "--lightning" in sys.argv else {})
    outcomes = {
        f"{name}, {label}": outcome(scenario.check, subject)
        for name, scenario in SCENARIOS.items()
        for label, subject in subjects.items()
        if scenario.ranks == 2 and subject.kind in scenario.kinds
    }
    makers = {name: lambda name=name: build(name) for name in NAMES}
    for mode in "value", "per_parameter", "adaptive":
        makers[mode] = lambda mode=mode: GradientClipping(0.05, mode)
    del makers["ElasticAveraging"]
    for name in NAMES:
        check = elastic_workers_follow_the_formula if "Elastic" in name else ddp_equals_one_process
        outcomes[f"DDP, {name}"] = outcome(check, name)
    outcomes["scores side by side"] = outcome(partial(check_against_separate_runs, **DDP), 2)
    outcomes["history"] = outcome(history_is_readable_on_both_ranks, "history")
    for name, make in makers.items():
        outcomes[f"sharded, {name}"] = outcome(sharding_equals_ddp, name, make)
    Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main()
