import pytest
from fastai.basic_train import Learner
from fastai.callback import Callback
from torch import nn

import fastai_ext as fx
from tests.learners import tiny_learner


def with_norms(tmp_path):
    learn = tiny_learner(tmp_path)
    norms = [
        nn.BatchNorm2d(3),
        nn.BatchNorm2d(3).requires_grad_(False),
        nn.BatchNorm2d(3, affine=False),
    ]
    learn.model = nn.Sequential(*norms, nn.SyncBatchNorm(3).requires_grad_(False))
    learn.layer_groups = [learn.model]
    return learn


@pytest.mark.parametrize(
    ("make", "frozen"),
    [
        (fx.BnFreeze, [False, True, True, True]),
        (lambda learn: fx.BnFreeze(learn.model), [False, True, True, True]),
        (lambda learn: fx.BnFreeze(learn.model[3]), [False, False, False, True]),
        (lambda learn: fx.BnFreeze(learn.model, all_layers=True), [True] * 4),
    ],
)
def test_bn_freeze_keeps_just_those_statistics(tmp_path, make, frozen):
    learn = with_norms(tmp_path)
    learn.fit(2, callbacks=[make(learn)])
    assert [bool(norm.num_batches_tracked == 0) for norm in learn.model] == frozen


def test_bn_freeze_warns_when_nothing_is_frozen(tmp_path):
    with pytest.warns(UserWarning, match="all_layers=True"):
        tiny_learner(tmp_path, callback_fns=[fx.BnFreeze]).fit(1)


class Thaw(Callback):
    _order = 500

    def __init__(self, model):
        self.model = model

    def on_batch_begin(self, train, **kwargs):
        self.model.train(train)


@pytest.mark.parametrize("backbone", ["test_resnet", "test_efficientnet"])  # timm's own norms
@pytest.mark.parametrize("given", [lambda learn: learn, lambda learn: learn.model])
def test_bn_freeze_follows_the_frozen_layer_groups_whoever_calls_train(tmp_path, backbone, given):
    model = fx.UPerNet(3, backbone, width=4)
    data, loss = tiny_learner(tmp_path).data, fx.CrossEntropyLoss()
    learn = Learner(data, model, loss_func=loss, layer_groups=model.layer_groups())

    def batches_counted(part):
        norms = [layer for layer in part.modules() if isinstance(layer, nn.BatchNorm2d)]
        return {int(norm.num_batches_tracked) for norm in norms}

    learn.freeze()
    learn.fit(1, callbacks=[freeze := fx.BnFreeze(given(learn)), Thaw(model)])
    assert (batches_counted(model.backbone), batches_counted(model.decoder)) == ({0}, {4})
    learn.unfreeze()
    with pytest.warns(UserWarning, match="froze nothing"):
        learn.fit(1, callbacks=[freeze])
    assert batches_counted(model.backbone) == {4}


def test_several_targets_arrive_as_one_argument_after_separate_inputs(tmp_path):
    calls = []

    class Model(nn.Conv2d):
        def forward(self, left, right, gt=None):
            calls.append((self.training, gt and len(gt)))
            return super().forward(left + right)

    learn = tiny_learner(
        tmp_path, n_train=4, n_val=4, loss_func=lambda out, first, second: out.mean()
    )
    learn.data.add_tfm(lambda batch: ([batch[0]] * 2, [batch[1]] * 2))
    learn.model = Model(3, 3, 1)
    learn.fit(1, callbacks=[fx.AddTargetClbk()])
    assert calls == [(True, 2), (False, None)]
