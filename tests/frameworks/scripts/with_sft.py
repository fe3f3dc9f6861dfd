from datasets import Dataset
from peft import LoraConfig
from shared import ARGUMENTS, MODEL, sentences, train
from transformers import set_seed
from trl import SFTConfig, SFTTrainer

set_seed(0)
rows = Dataset.from_dict(dict(text=sentences(0)))
train(
    SFTTrainer(MODEL, SFTConfig(**ARGUMENTS), train_dataset=rows, peft_config=LoraConfig(target_modules="all-linear"))
)
