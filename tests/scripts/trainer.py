"""Fine-tunes with `Trainer` on texts of many lengths, with an evaluation far ahead."""

import sys

import torch
import transformers

sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
config = transformers.LlamaConfig(vocab_size=8000, num_hidden_layers=1, **sizes)
lengths = [1024 if row == 1234 else 32 + row % 32 for row in range(2000)]


def padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence([each["input_ids"] for each in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids}


transformers.Trainer(
    transformers.LlamaForCausalLM(config),
    transformers.TrainingArguments(
        "out", eval_strategy="steps", eval_steps=500, num_train_epochs=3, disable_tqdm=True
    ),
    padded,
    [{"input_ids": torch.ones(each, dtype=torch.int64)} for each in lengths],
    [{"input_ids": torch.ones(512, dtype=torch.int64)}] * int(sys.argv[1]),
    compute_metrics=lambda result: {"rows": len(result.predictions)},
).train()
