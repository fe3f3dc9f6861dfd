from datasets import Dataset
from shared import ARGUMENTS, MODEL, sentences, train
from trl import DPOConfig, DPOTrainer

rows = Dataset.from_dict(dict(prompt=sentences(0), chosen=sentences(1), rejected=sentences(2)))
train(DPOTrainer(MODEL, args=DPOConfig(**ARGUMENTS), train_dataset=rows))
