"""transformers' `Trainer` and Lightning need no callback."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import torchlens_nb as tl


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_trainer_of_transformers(tmp_path):
    pytest.importorskip("accelerate")
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    class InOrder(torch.utils.data.IterableDataset):
        def __iter__(self):
            for row in range(40):
                ids = (torch.arange(6) + row) % 16
                # The second micro-batch of step 3 has the only row with token 19.
                yield {
                    "input_ids": ids.index_fill(0, torch.tensor(0), 19) if row == 15 else ids,
                    "labels": ids,
                }

    def trainer(steps):
        torch.manual_seed(0)
        config = GPT2Config(
            vocab_size=20,
            n_positions=8,
            n_embd=8,
            n_layer=1,
            n_head=2,
            bos_token_id=0,
            eos_token_id=0,
        )
        model = GPT2LMHeadModel(config)
        model.transformer.wte.register_forward_hook(
            lambda module, args, output: output / (args[0][..., None] != 19)
        )
        arguments = TrainingArguments(
            tmp_path,
            max_steps=steps,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            lr_scheduler_type="constant",
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            use_cpu=True,
        )
        return Trainer(model, arguments, train_dataset=InOrder())

    plain = trainer(3)
    plain.train()
    watched = trainer(8)
    with pytest.raises(tl.TrainingFault), tl.watch(watched.model) as run:
        watched.train()
    assert (run.fault.step, run.fault.micro_batch) == (3, 1)
    assert run.fault.trace.health.first_bad.func_name == "div"
    logged = [entry["loss"] for entry in plain.state.log_history[:3]]
    np.testing.assert_allclose(run.history.loss[:3], logged, rtol=1e-4)
    for ours, theirs in zip(watched.model.parameters(), plain.model.parameters(), strict=True):
        assert ours.equal(theirs)


@pytest.mark.filterwarnings("ignore")
def test_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Autoencoder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(nn.Linear(4, 3), nn.Dropout())
            self.decoder = nn.Linear(3, 4)

        def training_step(self, x, index):
            loss = F.mse_loss(self.decoder(self.encoder(x).tanh()), x) / x.std()
            self.log("loss", loss)
            return loss

        def validation_step(self, x, index):
            self.log("error", F.mse_loss(self.decoder(self.encoder(x)), x))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def fit(model, **options):
        torch.manual_seed(1)
        data = torch.randn(24, 4)
        data[14:16] = 1
        quiet = dict.fromkeys(
            ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
        )
        trainer = lightning.Trainer(
            accelerator="cpu",
            default_root_dir=tmp_path,
            accumulate_grad_batches=2,
            gradient_clip_val=1,
            max_epochs=1,
            **quiet | options,
        )
        trainer.fit(model, DataLoader(data, 2), DataLoader(data[:4], 2))

    plain, watched = Autoencoder(), Autoencoder()
    watched.load_state_dict(plain.state_dict())
    fit(plain, max_steps=3)
    with pytest.raises(tl.TrainingFault), tl.watch(watched) as run:
        fit(watched)
    first_bad = run.fault.trace.health.first_bad
    assert (run.fault.step, first_bad.func_name) == (3, "div")
    assert first_bad.source.function == "training_step"
    for ours, theirs in zip(watched.parameters(), plain.parameters(), strict=True):
        assert ours.equal(theirs)
