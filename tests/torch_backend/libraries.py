"""The usual trainers on two ranks, as docs/pytorch.md sets them up, against plain SGD in one process."""

import copy
import os

import accelerate
import lightning
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from tests.torch_backend.scenarios import free_port, run

RATE, STEPS = 0.1, 3
torch.manual_seed(0)
TEXT = torch.randint(31, (4, 6))
MODEL = transformers.LlamaForCausalLM(
    transformers.LlamaConfig(
        vocab_size=31, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
)


def loss_of(model, text):
    return model(input_ids=text, labels=text).loss


def trained_alone():
    optimizer = torch.optim.SGD((model := copy.deepcopy(MODEL)).parameters(), RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, TEXT).backward()
        optimizer.step()
    return model


def with_lightning(folder):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = MODEL

        def training_step(self, text):
            return loss_of(self.model, text)

        def validation_step(self, text):
            self.log("loss", loss_of(self.model, text), sync_dist=True, batch_size=len(text))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), RATE)

    trainer = lightning.Trainer(
        strategy=DDPStrategy(process_group_backend="aiocomm"),
        accelerator="cpu",
        devices=2,
        max_epochs=STEPS,
        logger=False,
        default_root_dir=folder,
        enable_checkpointing=False,
    )
    trainer.fit(Module(), DataLoader(TEXT, 2), DataLoader(TEXT, 2))
    return trainer.callback_metrics["loss"].item()


def with_accelerate(folder):
    dist.init_process_group("aiocomm")
    accelerator = accelerate.Accelerator(cpu=True)
    model, optimizer, batches = accelerator.prepare(
        MODEL, torch.optim.SGD(MODEL.parameters(), RATE), DataLoader(TEXT, 2)
    )
    for _ in range(STEPS):
        for text in batches:
            optimizer.zero_grad()
            accelerator.backward(loss_of(model, text))
            optimizer.step()
    return accelerator.gather_for_metrics(loss_of(model, text)[None]).mean().item()


def with_the_trainer(folder):
    dist.init_process_group("aiocomm")
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        num_train_epochs=STEPS,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        average_tokens_across_devices=False,
    )
    rows = [{"input_ids": text, "labels": text} for text in TEXT]
    trainer = Trainer(MODEL, arguments, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    return trainer.evaluate()["eval_loss"]


def main(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    expected = trained_alone()
    loss = train(folder)
    assert dist.get_backend() == "aiocomm"
    torch.testing.assert_close(MODEL.state_dict(), expected.state_dict())
    torch.testing.assert_close(loss, loss_of(expected, TEXT).item(), rtol=1e-5, atol=0)
    dist.destroy_process_group()


if __name__ == "__main__":
    for train in (with_lightning, with_accelerate, with_the_trainer):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
        run(main, 0, 0)
        print("passed", train.__name__, flush=True)
