"""Tiny random models that embed or classify, and what Transformers makes of them."""

import atexit
import json
import shutil
import tempfile
from functools import cache

import torch
import transformers
from tokenizers.processors import TemplateProcessing

from support.checkpoints import CONTEXT, FAMILIES, VOCAB_SIZE
from support.tokenizers import byte_level_tokenizer

TEXTS = ["a", "hello world", "the quick brown fox " * 30, "naïve café 東京", "", "dog " * 70]
_ENCODER = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
_ENCODER |= {"num_hidden_layers": 2, "max_position_embeddings": CONTEXT}
_LATER = {"max_position_embeddings": CONTEXT + 4, "pad_token_id": 3, "type_vocab_size": 1}
ENCODERS = {"bert": _ENCODER, "roberta": _ENCODER | _LATER, "xlm-roberta": _ENCODER | _LATER}
_SPECIAL = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1)
_MODERN = {"num_hidden_layers": 3, "local_attention": 24, "classifier_pooling": "mean"}
ENCODERS |= {
    "distilbert": {"dim": 64, "hidden_dim": 96, "n_heads": 2, "n_layers": 2},
    "mpnet": _ENCODER | {"max_position_embeddings": CONTEXT + 2, "pad_token_id": 1},
    "modernbert": _ENCODER | _SPECIAL | _MODERN,
    "gemma3_text": FAMILIES["gemma3"][1] | {"use_bidirectional_attention": True},
}


@cache
def pooling_model(family="bert", head="", labels=1):
    """A folder, and its model. `head` ends the name of one of Transformers' AutoModel classes."""
    model_type, values = (family, ENCODERS[family]) if family in ENCODERS else FAMILIES[family]
    values = {"vocab_size": VOCAB_SIZE, "num_labels": labels, "pad_token_id": 3} | values
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(values)))
    model = getattr(transformers, f"AutoModel{head}").from_config(config).eval()
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.named_parameters():
        is_norm = tensor.ndim == 1 and name.endswith("weight")
        tensor.data.normal_(float(is_norm), 0.15, generator=generator)
    folder = tempfile.mkdtemp(prefix=f"tiny-{family}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    model.save_pretrained(folder)
    tokenizer = byte_level_tokenizer()
    tokenizer.pad_token, tokenizer.chat_template = "<|end|>", None
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", 0), ("</s>", 1)]
    )
    tokenizer.save_pretrained(folder)
    return folder, model.requires_grad_(False)


def states(model, ids):
    return model.base_model(torch.tensor([ids])).last_hidden_state[0]


def pair_logits(folder, model, first, second, **truncation):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    typed = getattr(model.config, "type_vocab_size", 0) > 1
    given = tokenizer([first], [second], return_token_type_ids=typed, **truncation)
    return model(**given.convert_to_tensors("pt")).logits[0]
