"""Made-up text, and tiny Learners on it."""

import pandas as pd
from fastai import text

NUMBERS = ["one", "two", "three", "four", "five", "six"]
_RNN = {"emb_sz": 16, "n_hid": 16, "n_layers": 2}
_ATTENTION = {"n_layers": 3, "n_heads": 2, "d_model": 16, "d_head": 4, "d_inner": 16, "ctx_len": 16}
_LSTM_CONFIGS = text.awd_lstm_lm_config, text.awd_lstm_clas_config
ARCHITECTURES = {
    "lstm": (text.AWD_LSTM, _LSTM_CONFIGS, {**_RNN, "n_layers": 1}),
    "lstm bidir": (text.AWD_LSTM, _LSTM_CONFIGS, {**_RNN, "bidir": True}),
    "qrnn": (text.AWD_LSTM, _LSTM_CONFIGS, {**_RNN, "qrnn": True}),
    "qrnn bidir": (text.AWD_LSTM, _LSTM_CONFIGS, {**_RNN, "qrnn": True, "bidir": True}),
    "Transformer": (text.Transformer, (text.tfmer_lm_config, text.tfmer_clas_config), _ATTENTION),
    "TransformerXL": (
        text.TransformerXL,
        (text.tfmerXL_lm_config, text.tfmerXL_clas_config),
        {**_ATTENTION, "mem_len": 4},
    ),
}
SPACES = text.Tokenizer(text.BaseTokenizer, n_cpus=1)


def table(n_rows):
    """Return texts that count up to some number, or that tell of rain."""
    rows = [
        ("count", " ".join(NUMBERS[: 6 - row % 3])) if row % 2 else ("rain", "cold wet rain falls")
        for row in range(n_rows)
    ]
    return pd.DataFrame(rows, columns=["label", "text"])


def language_data(folder, tokenizer=SPACES):
    return text.TextLMDataBunch.from_df(
        folder, table(22), table(6), tokenizer=tokenizer, bs=4, bptt=8
    )


def language_learner(folder, name, tokenizer=SPACES, **options):
    arch, (config, _), sizes = ARCHITECTURES[name]
    data = language_data(folder, tokenizer)
    return text.language_model_learner(
        data, arch, {**config, **sizes}, drop_mult=0.1, pretrained=False, **options
    )


def classifier(folder, name, tokenizer=SPACES, vocab=None):
    arch, (_, config), sizes = ARCHITECTURES[name]
    data = text.TextClasDataBunch.from_df(
        folder, table(22), table(6), tokenizer=tokenizer, vocab=vocab, bs=8, num_workers=0
    )
    return text.text_classifier_learner(
        data, arch, config={**config, **sizes}, drop_mult=0.1, pretrained=False
    )
