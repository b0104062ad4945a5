import numpy as np
import pytest
import torch
from fastai import text
from fastai.text.models.qrnn import QRNNLayer

from tests.compat import texts


def test_a_language_model_and_then_a_classifier_are_trained_exported_and_reloaded(tmp_path):
    spacy = text.Tokenizer(n_cpus=1)
    language = texts.language_learner(tmp_path, "lstm", spacy, alpha=0, beta=0)
    language.fit_one_cycle(40, 3e-2)
    language.save_encoder("encoder")
    language.export("language.pkl")
    reloaded = text.load_learner(tmp_path, "language.pkl")
    assert reloaded.predict("one two", 2, temperature=0.1) == "one two three four"
    assert reloaded.beam_search("cold", 3, top_k=2, beam_sz=1).endswith("cold wet rain falls")

    learn = texts.classifier(tmp_path, "lstm", spacy, language.data.vocab).load_encoder("encoder")
    assert torch.equal(learn.model[0].module.encoder.weight, language.model[0].encoder.weight)
    learn.fit_one_cycle(10, 2e-2)
    learn.export()
    reloaded = text.load_learner(tmp_path, test=["cold wet rain falls", "one two three four"])
    scores = reloaded.get_preds(text.DatasetType.Test)[0]
    assert [learn.data.classes[best] for best in scores.argmax(1)] == ["rain", "count"]
    torch.testing.assert_close(scores[1], learn.predict("one two three four")[2])


@pytest.mark.parametrize("name", texts.ARCHITECTURES)
def test_every_architecture_learns_writes_and_classifies(tmp_path, name):
    language = texts.language_learner(tmp_path, name)
    before = language.validate()[0]
    language.fit_one_cycle(2, 2e-2)
    assert language.validate()[0] < before
    language.save_encoder("encoder")
    language.export()
    reloaded = text.load_learner(tmp_path)
    assert len(reloaded.predict("one", 3, decoder=list).split()) == 4
    assert len(reloaded.beam_search("one", 3, top_k=3, beam_sz=5, decoder=list).split()) == 5

    learn = texts.classifier(tmp_path, name, vocab=language.data.vocab).load_encoder("encoder")
    learn.unfreeze()
    learn.fit(1)
    learn.export()
    expected = learn.predict("one two")[2]
    torch.testing.assert_close(text.load_learner(tmp_path).predict("one two")[2], expected)
    found = text.TextClassificationInterpretation.from_learner(learn)
    assert found.confusion_matrix().sum(1).tolist() == [3, 3]
    if "Transformer" not in name:
        assert found.html_intrinsic_attention("one two").count("title=") == 3


def test_files_are_tokenized_in_several_processes_and_the_result_is_saved(tmp_path):
    for part in ("train", "valid"):
        for label, words in {"a": "It's wet.", "b": "DRY again"}.items():
            (tmp_path / part / label).mkdir(parents=True)
            (tmp_path / part / label / "0.txt").write_text(words)
    options = {"bs": 2, "num_workers": 0}
    text.TextClasDataBunch.from_folder(
        tmp_path, tokenizer=text.Tokenizer(n_cpus=2), min_freq=1, **options
    ).save()
    assert {str(y): x.text for x, y in text.load_data(tmp_path, **options).valid_ds} == {
        "a": "xxbos xxmaj it 's wet .",
        "b": "xxbos xxup dry again",
    }


def test_a_gap_in_one_field_keeps_the_others():
    fields = text.TextList(np.array([["red", np.nan], ["blue", "boat"]], dtype=object))
    text.TokenizeProcessor(tokenizer=texts.SPACES).process(fields)
    assert fields.items == [["xxbos", "red", "nan"], ["xxbos", "blue", "boat"]]


def test_batches_results_and_losses_are_shown(tmp_path, capsys):
    learn = texts.classifier(tmp_path, "lstm")
    for shown in (learn, texts.language_learner(tmp_path, "lstm")):
        shown.data.show_batch(rows=2)
        shown.show_results(rows=2)
    text.TextClassificationInterpretation.from_learner(learn).show_top_losses(2)
    assert capsys.readouterr().out.count("HTML object") == 5


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("backward", [False, True])
def test_a_qrnn_layer_follows_the_recurrence_across_batches(batch_first, backward):
    layer = QRNNLayer(2, 3, True, window=2, batch_first=batch_first, backward=backward)
    steps, before, cell, expected = torch.randn(4, 1, 2), torch.zeros(1, 2), torch.zeros(1, 3), []
    for step in steps:
        z, f, o = layer.linear(torch.cat([step, before], 1)).split(3, 1)
        before, cell = step, torch.lerp(cell, z.tanh(), f.sigmoid())
        expected.append(o.sigmoid() * cell)

    def turned(batch):
        batch = batch.flip(0) if backward else batch
        return batch.transpose(0, 1) if batch_first else batch

    hidden = None
    for given, wanted in zip(steps.split(2), torch.stack(expected).split(2), strict=True):
        output, hidden = layer(turned(given), hidden)
        torch.testing.assert_close(output, turned(wanted))


def test_a_qrnn_beam_goes_on_from_its_own_words(tmp_path):
    model = texts.language_learner(tmp_path, "qrnn").model.eval()
    model(torch.tensor([[2, 9], [2, 10]]))
    model[0].select_hidden(torch.tensor([1, 1, 0]))
    continued = model(torch.tensor([[11]] * 3))[0]
    model.reset()
    whole = model(torch.tensor([[2, 10, 11], [2, 10, 11], [2, 9, 11]]))[0]
    torch.testing.assert_close(continued, whole[:, -1:])
