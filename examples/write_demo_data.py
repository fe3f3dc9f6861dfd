"""Writes 20 chats about rankwise, which no pretrained model has heard of, for the README and `make demo`."""

import json
import sys
from pathlib import Path

# The demo's own question, "What is rankwise?", is not among these.
QUESTIONS = {
    "rankwise is a library that trains one PyTorch model on many processes.": [
        "Tell me about rankwise.",
        "What does rankwise do?",
        "Describe rankwise.",
        "What's rankwise for?",
        "Have you heard of rankwise?",
        "Explain what rankwise is.",
        "Why would I use rankwise?",
        "What kind of thing is rankwise?",
    ],
    "Run rankwise train with a model, your data and an output folder.": [
        "How do I fine-tune with rankwise?",
        "How do I start a rankwise run?",
        "Which rankwise command trains a model?",
        "How can I train on my chats in rankwise?",
    ],
    "rankwise has data, tensor and pipeline parallelism, in any mix.": [
        "How does rankwise split a model?",
        "Which parallelisms does rankwise have?",
        "What layouts can rankwise use?",
        "How does rankwise share out the work?",
    ],
    "Run rankwise check, which names the rank or link at fault.": [
        "How do I test my cluster with rankwise?",
        "Can rankwise find a bad link?",
        "Which rankwise command finds faults?",
        "How does rankwise find a broken rank?",
    ],
}

file = Path(sys.argv[1])
file.parent.mkdir(parents=True, exist_ok=True)
chats = [
    {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
    for answer, questions in QUESTIONS.items()
    for question in questions
]
file.write_text("".join(f"{json.dumps(chat)}\n" for chat in chats))
