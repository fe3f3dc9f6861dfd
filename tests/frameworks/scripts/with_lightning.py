import lightning
import torch
from shared import MODEL, report, token_rows
from transformers import AutoModelForCausalLM


class Tuner(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.losses = AutoModelForCausalLM.from_pretrained(MODEL).train(), []

    def training_step(self, ids):
        loss = self.model(input_ids=ids, labels=ids).loss
        self.losses.append(self.all_gather(loss).mean().item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


tuner = Tuner()
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True)
trainer.fit(tuner, torch.utils.data.DataLoader(token_rows(), batch_size=2))
report(tuner.losses, tuner.model)
