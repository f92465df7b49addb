"""Each framework on two real gloo ranks, under DDP and FSDP2, against a run in one process."""

import gc
import os
import sys
import weakref
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import lightning
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from datasets import Dataset
from framework_runs import (
    QUIET_ON_CPU,
    collate,
    forget_accelerator,
    tiny_llama,
    tiny_tokenizer,
)
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from peft import LoraConfig
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

from kfac_train import KFACOptimizer
from kfac_train.curvature.shards import is_sharded
from kfac_train.optimizer.tensors import whole

sys.path.append(str(Path(__file__).parents[1] / "ranks"))
from forking import on_ranks

STEPS, RESUME_AT, BATCH = 5, 3, 4
TOKENS = torch.randint(2, 24, (STEPS * BATCH, 8), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": ids} for ids in TOKENS.tolist()]
FSDP = {"version": 2, "auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}


def forget_last_run():
    forget_accelerator()
    for name in [name for name in os.environ if name.startswith(("ACCELERATE_", "FSDP_"))]:
        del os.environ[name]


def start_accelerate(parallel):
    PartialState(cpu=True)
    if parallel == "fsdp":  # accelerate shards only what it takes for cards.
        PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU


def trainer_arguments(kind, parallel, folder):
    settings = QUIET_ON_CPU | {
        "output_dir": folder,
        "max_steps": STEPS,
        "save_steps": RESUME_AT,
        "per_device_train_batch_size": BATCH // dist.get_world_size(),
        "train_sampling_strategy": "sequential",
        "bf16": False,
        **({"fsdp": True, "fsdp_config": dict(FSDP)} if parallel == "fsdp" else {}),
    }
    arguments = kind(**settings)
    start_accelerate(parallel)
    return arguments


def in_trainer(parallel, settings, folder, resume):
    trainer = Trainer(
        model_init=lambda: tiny_llama(tied=True),
        args=trainer_arguments(TrainingArguments, parallel, folder),
        data_collator=collate,
        train_dataset=ROWS,
        optimizer_cls_and_kwargs=(KFACOptimizer, settings),
    )
    trainer.train(resume_from_checkpoint=f"{folder}/checkpoint-{RESUME_AT}" if resume else None)
    return trainer.model, trainer.optimizer.optimizer


def in_trl(parallel, settings, folder, resume):
    config = trainer_arguments(SFTConfig, parallel, folder)
    trainer = SFTTrainer(
        tiny_llama(),
        config,
        train_dataset=Dataset.from_list(ROWS),
        processing_class=tiny_tokenizer(),
        peft_config=LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"),
        optimizer_cls_and_kwargs=(KFACOptimizer, settings),
    )
    trainer.train(resume_from_checkpoint=f"{folder}/checkpoint-{RESUME_AT}" if resume else None)
    return trainer.model, trainer.optimizer.optimizer


def in_accelerate(parallel, settings, folder, resume):
    start_accelerate(parallel)
    plugin = None
    if parallel == "fsdp":
        policy = "transformer_based_wrap"
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy=policy)
    accelerator, model = Accelerator(cpu=True, fsdp_plugin=plugin), tiny_llama()
    unsharded = [weakref.ref(weight) for weight in model.parameters()]
    loader = DataLoader(ROWS, BATCH // dist.get_world_size(), collate_fn=collate)
    optimizer = KFACOptimizer(model, **settings)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    if parallel == "fsdp":
        gc.collect()
        assert not any(weight() is not None for weight in unsharded)
    if resume:
        accelerator.load_state(folder)
    for step, batch in list(enumerate(loader, 1))[RESUME_AT * resume :]:
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
        if step == RESUME_AT:
            accelerator.save_state(folder)
            accelerator.wait_for_everyone()
    return model, optimizer.optimizer


class Module(lightning.LightningModule):
    def __init__(self, settings):
        super().__init__()
        self.model, self.settings = tiny_llama(), settings

    def configure_model(self):
        if self.device_mesh:
            for part in (*self.model.model.layers, self.model):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def training_step(self, _):
        rows = ROWS[self.global_step * BATCH :][:BATCH]
        return self.model(**collate(rows[self.global_rank :: self.trainer.world_size])).loss

    def configure_optimizers(self):
        return KFACOptimizer(self, **self.settings)


def in_lightning(parallel, settings, folder, resume):
    ranks = dist.get_world_size()
    strategies = {
        "alone": lambda: "auto",
        "ddp": DDPStrategy,
        "fsdp": lambda: ModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1),
    }
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=strategies[parallel](),
        plugins=TorchElasticEnvironment(),
        max_steps=STEPS,
        callbacks=ModelCheckpoint(folder, "{step}", every_n_train_steps=RESUME_AT),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module, path = Module(settings), f"{folder}/step={RESUME_AT}.ckpt" if resume else None
    trainer.fit(module, DataLoader(range(STEPS * ranks)), ckpt_path=path)
    return module, trainer.optimizers[0]


# Each framework takes the automatic rate in one kind of job, and a named rate in the other.
RATES = {
    in_trainer: {"ddp": 0.003, "fsdp": None},
    in_trl: {"ddp": None, "fsdp": 0.003},
    in_accelerate: {"ddp": 0.003, "fsdp": None},
    in_lightning: {"ddp": None, "fsdp": 0.003},
}


def run(framework, parallel, lr, resume=False):
    forget_last_run()
    folder = f"{framework.__name__}-{parallel}-{lr}"
    model, optimizer = framework(parallel, {"lr": lr, "max_rows": None}, folder, resume)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    assert all(is_sharded(weight) == (parallel == "fsdp") for weight in trained)
    assert ("automatically" in optimizer.report().rate) == (lr is None)
    return [whole(weight).detach() for weight in trained]


def alone(framework):
    for parallel, lr in RATES[framework].items():
        # accelerate replaces the parameters as it shards, so the hooks come one batch late.
        is_late = parallel == "fsdp" and framework is not in_lightning
        with mock.patch.object(KFACOptimizer, "_prepare_step") if is_late else nullcontext():
            torch.save(run(framework, "alone", lr), f"{framework.__name__}-{lr}.pt")


def together(framework):
    for parallel, lr in RATES[framework].items():
        unbroken = run(framework, parallel, lr)
        # TRL's loss hides the logits, which each rank estimates from a few of its own vectors.
        close = {"rtol": 0, "atol": 1e-3 if framework is in_trl else 1e-4}
        assert_close(unbroken, torch.load(f"{framework.__name__}-{lr}.pt"), **close)
        assert_close(run(framework, parallel, lr, resume=True), unbroken, rtol=0, atol=0)
        print(f"passed: {framework.__name__}, {parallel}")


def for_each(check, names):
    for framework in RATES:
        if framework.__name__ in names or not names:
            check(framework)


if __name__ == "__main__":
    import torch._dynamo

    gc.freeze()  # The frameworks collect garbage often, and that is slow over all their modules.
    on_ranks(1, for_each, alone, sys.argv[1:])
    on_ranks(2, for_each, together, sys.argv[1:])
