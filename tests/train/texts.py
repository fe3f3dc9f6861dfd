"""Text, and small tokenizers of the two kinds that split it differently."""

from functools import cache
from pydoc_data.topics import topics

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

TEXT = "\n".join(topics.values())[:40_000]


@cache
def small_tokenizer(kind="bytes"):
    """A GPT-2-like tokenizer ("bytes"), or one like Llama 2's, which marks the start of every text ("pieces")."""
    engine = Tokenizer(models.BPE(unk_token="<unk>"))
    if kind == "bytes":
        engine.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        engine.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        engine.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    engine.train_from_iterator([TEXT[start : start + 200] for start in range(0, 20_000, 200)], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=engine, unk_token="<unk>", bos_token="<s>", eos_token="</s>")
