from shared import ARGUMENTS, MODEL, token_rows, train
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

rows = [dict(input_ids=row, labels=row) for row in token_rows()]
arguments = TrainingArguments(**ARGUMENTS, gradient_checkpointing=True)
train(Trainer(AutoModelForCausalLM.from_pretrained(MODEL), arguments, train_dataset=rows))
