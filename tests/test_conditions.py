"""Conditions other than labels pass through objectives and samplers that know nothing of them."""

from dataclasses import dataclass

import pytest
import torch
from helpers import SD, GaussianConsistency, GaussianFlow, error, randomised
from torch import nn

import scm
from scm.conditions.kind import Conditioning, Kind
from scm.conditions.labels import Labels
from scm.nets import net_settings
from scm.nets.embedding import Signature
from scm.objectives import OBJECTIVES

NULL = {"text": torch.zeros(3, 2), "mask": torch.tensor([True, False, False]), "image": torch.zeros(1, 4, 4)}


def prompts(n):
    return {"text": torch.randn(n, 3, 2), "mask": torch.ones(n, 3, dtype=torch.bool), "image": torch.rand(n, 1, 4, 4)}


def centre(cond):
    words = (cond["text"] * cond["mask"][..., None]).sum(1) / cond["mask"].sum(1, keepdim=True)
    return 0.2 * words + 0.1 * cond["image"].mean((1, 2, 3))[:, None]


class Prompted(nn.Module):
    """The exact model of data N(centre(cond), 0.2^2), which notes each condition that it gets."""

    def __init__(self, exact=GaussianFlow):
        super().__init__()
        self.exact, self.gain, self.seen = exact, nn.Parameter(torch.ones(())), []

    def forward(self, x, t, cond):
        self.seen.append(cond)
        return self.gain * self.exact(centre(cond), 0.2)(x, t)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_every_objective_passes_a_bundle_on(name):
    cls, net, teacher, cond = OBJECTIVES[name], Prompted(), Prompted(), prompts(8)
    distils = {"teacher": scm.wrap(teacher, "trigflow", (2,), null=NULL)} if cls.Settings().distils else {}
    cls(net, **distils)(torch.randn(8, 2), cond).loss.backward()
    assert net.gain.grad.isfinite() and bool(teacher.seen) == bool(distils)
    assert all(seen.keys() == cond.keys() and all(seen[key] is cond[key] for key in cond) for seen in net.seen)


def test_dropout_hides_all_of_a_samples_condition_together():
    net, cond = Prompted(), prompts(200) | {"labels": torch.arange(200) % 5}
    scm.DiffusionLoss(net, null=NULL, classes=5, label_dropout=0.25)(torch.randn(200, 2), cond)
    (seen,) = net.seen
    hidden = seen["labels"] == 5
    assert hidden.sum() == 50
    for key, null in NULL.items():
        assert (seen[key][hidden] == null).all() and torch.equal(seen[key][~hidden], cond[key][~hidden])


@pytest.mark.parametrize("scale", [1, 2.5])
def test_guided_samples_have_the_mean_of_the_closed_form(scale):
    """Both Gaussians have one spread, so guidance moves the mean from the null's 0 to `scale` times the prompt's."""
    model = scm.wrap(Prompted(), "trigflow", (2,), null=NULL)
    two = prompts(2)
    cond = {key: values.repeat_interleave(2000, 0) for key, values in two.items()}
    samples = model.sample(4000, 32, cond=cond, guidance=scale, batch=1500).view(2, 2000, 2)
    torch.testing.assert_close(samples.mean(1), scale * centre(two), atol=0.02, rtol=0)
    one = {key: values[1] for key, values in two.items()}
    assert torch.equal(model.sample(4000, 32, cond=one, guidance=scale, batch=1500)[2000:], samples[1])


def test_a_guided_teachers_exact_student_has_no_loss():
    class Student(nn.Module):
        def forward(self, x, t, cond):
            scale = cond["guidance"][:, None] if "guidance" in cond else 2
            return GaussianConsistency(scale * centre(cond), 0.2)(x, t)

    teacher, x0 = scm.wrap(Prompted(), "trigflow", (2,), null=NULL), torch.randn(64, 2, dtype=torch.float64) * SD
    sizes = [
        scm.ConsistencyLoss(Student(), teacher=teacher, guidance=guidance, warmup=0)(x0, prompts(64)).size.mean()
        for guidance in ([1, 3], 2, 3)
    ]
    assert max(sizes[:2]) < 1e-6 and sizes[2] > 1e-2


@pytest.mark.parametrize(
    "cond, message",
    [
        ({"txet": NULL["text"]}, "did you mean 'text'"),
        ({"text": NULL["text"]}, "needs 'mask'"),
        (prompts(3), r"\(3, 2\), or 4 of those"),
    ],
)
def test_a_wrong_condition_is_named(cond, message):
    with pytest.raises(scm.UserError, match=message):
        scm.wrap(Prompted(), "trigflow", (2,), null=NULL).sample(4, cond=cond)


def test_a_bare_tensor_stays_bare():
    class Policy(nn.Module):
        def forward(self, x, t, observation):
            self.seen = observation
            return x

    scm.DiffusionLoss(net := Policy(), null=torch.zeros(4), label_dropout=0.5)(torch.randn(10, 2), torch.ones(10, 4))
    assert sorted(net.seen.sum(1).tolist()) == [0] * 5 + [4] * 5


@dataclass(frozen=True)
class Vector(Kind):
    name = "vector"

    def null(self):
        return torch.zeros(5)

    def encoder(self, width):
        return nn.Linear(5, width, bias=False)


@pytest.mark.parametrize("name", ["unet", "edm2", "mlp"])
def test_a_new_kind_is_one_class(name):
    conditioning = Conditioning((Labels.numbered(2), Vector()))
    net = randomised(net_settings({"name": name, "width": 8, "blocks": 1}).build(Signature((3, 8, 8), conditioning)))
    x, t = torch.randn(4, 3, 8, 8), torch.rand(4)
    cond = {"labels": torch.arange(4) % 2, "vector": torch.randn(4, 5)}
    assert error(net(x, t, cond), net(x, t, cond | {"vector": -cond["vector"]})) > 1e-4
    scm.DiffusionLoss(net, conditioning=conditioning)(x, cond).loss.backward()
    assert next(p for key, p in net.named_parameters() if "vector" in key).grad.any()


def test_a_model_without_labels_learns_them_and_its_student_keeps_them():
    """The ring's classes are its eight modes. A teacher without labels could not teach them."""
    short = {"eval.every": 0, "preview_every": 0, "steps": 200, "batch": 128, "net.blocks": 2}
    plain = scm.train("toy-diffusion", short, out="plain")
    short |= {"data.labels": True, "objective.name": "scd"}
    with pytest.raises(scm.UserError, match="teacher=plain has 0 classes"):
        scm.train("toy", short, init_from=plain)
    student = scm.load(scm.train("toy", short | {"pretrain.init_from": plain, "pretrain.steps": 200}))
    labels = torch.arange(400) % 8
    x, y = student.sample(400, label=labels).T
    assert ((torch.atan2(y, x) * 4 / torch.pi).round() % 8 == labels).float().mean() > 0.95
