"""The Triton kernels: their results, their needs on real cards, and the trials that choose among them."""

import json
from functools import cache

import pytest
import torch
from helpers import ROOT, error, finish, start

pytest.importorskip("triton")

import kernel_limits
from simulation import simulated_cuda

from scm.cli import app
from scm.runtime.hardware import Card, device_seconds
from scm.runtime.randomness import seeded
from scm.tangent import choice, fused_attention, fused_norm, norm, trial
from scm.tangent.attention import attention
from scm.tangent.merge import Merge
from scm.tangent.pair import Pair

plan_of = cache(kernel_limits.plan_of)


@pytest.mark.parametrize(
    "part",
    [
        "norms",
        "attentions",
        "masks",
        "check_offset_keys",
        pytest.param("networks", marks=pytest.mark.slow_without_a_card),
        pytest.param("trained", marks=pytest.mark.slow),
    ],
)
def test_the_kernels_match_plain_pytorch(part, request, tmp_path):
    env = {"SCM_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}  # it forces verdicts, which no other test may find
    env["TRITON_INTERPRET"] = str(int(request.config.option.device != "cuda"))
    print(finish(start(ROOT / "tests/kernel_checks.py", part, env=env)))


def assert_within_limits(capability, launches):
    built = kernel_limits.needs(capability, launches)
    assert built and not {needs.kernel: faults for needs in built if (faults := needs.faults(capability))}


@pytest.mark.parametrize("capability", kernel_limits.CARDS)
@pytest.mark.cpu
def test_the_heaviest_kernels_of_cifar10_fit_each_card(capability):
    """Attention, and the norm where it has the most to hold. The slow test takes every shape of every recipe."""
    launches = kernel_limits.launches(capability, [plan_of("cifar10-sct")], devices=[1])

    def heavy(kernel, grid, args, options):
        return "attention" in kernel.__module__ or options["WIDTH"] == 12

    assert_within_limits(capability, [launch for launch in launches if heavy(*launch)])


@pytest.mark.slow
@pytest.mark.parametrize("capability", kernel_limits.CARDS)
@pytest.mark.cpu
def test_every_kernel_of_every_recipe_fits_each_card(capability):
    assert_within_limits(capability, kernel_limits.launches(capability, [*map(plan_of, kernel_limits.RECIPES)]))


@pytest.mark.slow
@pytest.mark.parametrize("capability", [card for card in kernel_limits.CARDS if card >= 80])
@pytest.mark.cpu
def test_masked_attention_fits_each_card(capability):
    launches = []
    with simulated_cuda(values=False, capability=capability) as gpu:
        gpu.on_launch = lambda *launch: launches.append(launch)
        for width in 40, 64, 128:
            x = torch.empty(2, 3, 256, width, dtype=torch.bfloat16, device=gpu.device)
            parts = [Pair(x, x)] * 3
            for bias, causal in (x.new_empty(2, 1, 1, 256), False), (None, True):
                for tiling in fused_attention.list_tilings(choice.card_of(gpu.device), parts, 1.0, bias, causal):
                    fused_attention.launch(list(tiling), parts, 1.0, bias, causal)
    assert_within_limits(capability, launches)


@pytest.mark.parametrize(
    "capability, tiling, width, fault",
    [
        (86, [64, 32, 8, 3], 256, "shared memory"),
        (100, [256, 32, 8, 1], 256, "tensor memory"),
        (89, [64, 32, 4, 1], 17, "2-byte loads"),
        (86, [64, 32, 4, 1], 256, "spills"),
    ],
)
@pytest.mark.cpu
def test_the_limits_catch_a_bad_kernel(capability, tiling, width, fault):
    launches = []
    with simulated_cuda(values=False) as gpu:
        gpu.on_launch = lambda *launch: launches.append(launch)
        x = torch.empty(2, 1, 256, width, dtype=torch.float16, device=gpu.device)
        fused_attention.launch(tiling, [Pair(x, x)] * 3, 1.0, None, False)
    assert fault in kernel_limits.needs(capability, launches)[0].faults(capability)


@pytest.mark.cpu
def test_a_small_grid_is_split_until_it_fills_the_card():
    x, ones, launches = Pair(torch.empty(64, 64, 64, 64, device="meta")), Pair(torch.ones(64)), []
    first = fused_norm.tilings(Card("H100", 90, 132), Merge(x), ones, ones, None, 16)[0]
    with simulated_cuda(values=False) as gpu:
        gpu.on_launch = lambda kernel, grid, *_: launches.append(torch.Size(grid).numel())
        ones = ones.map(lambda x: x.to(gpu.device))
        fused_norm.launch(list(first), Merge(x), ones, ones, None, 16, True, 1e-6, 0)
    assert len(launches) == 2 and min(launches) > 3 * 132


class Bench:
    """A simulated card with three tilings of the norm, whose times and faults a test sets."""

    def __init__(self, monkeypatch, gpu):
        self.gpu, self.ran, self.faults, self.seconds = gpu, [], {}, {1: 3.0, 2: 2.0, 3: 1.0, None: 5.0}
        monkeypatch.setattr(fused_norm, "tilings", lambda *_: [(1,), (2,), (3,)])
        monkeypatch.setattr(fused_norm, "launch", self.launch)
        monkeypatch.setattr(trial, "device_seconds", self.timed)

    def launch(self, tiling, merge, *others):
        self.ran.append(tiling[0])
        (y,) = norm.twin(merge, *others)
        return [self.faults.get((tiling[0], merge.x.value.shape[1]), lambda y: y)(y)]

    def timed(self, work, device):
        self.ran.clear()
        work()
        return self.seconds[self.ran[-1] if self.ran else None]

    def served(self, channels=8):
        """The tiling that a call uses, once the trial is over. The result is right whichever it is."""
        x = torch.randn(6, channels, 4, 4, device=self.gpu.device, requires_grad=True)
        ones = Pair(torch.ones(channels, device=self.gpu.device))
        norm.activate(Pair(x, x.detach()), ones, ones, 2)
        self.ran.clear()
        y = norm.activate(Pair(x, x.detach()), ones, ones, 2, silu=True)
        assert error(y.value, torch.nn.functional.silu(torch.nn.functional.group_norm(x, 2, eps=1e-6) + 1)) < 1e-5
        return self.ran[-1] if self.ran else None


@pytest.fixture
def bench(monkeypatch):
    with simulated_cuda() as gpu, monkeypatch.context() as patch:
        yield Bench(patch, gpu)


def cannot_launch(y):
    raise RuntimeError("out of resource: shared memory")


def last_sample_wrong(y):
    return Pair(torch.cat([y.value[:-1], 2 * y.value[-1:]]), y.tangent)


FAULTS = {
    "launch": cannot_launch,
    "tangent": lambda y: Pair(y.value, 1.01 * y.tangent),
    "gradient": lambda y: Pair(2 * y.value - y.value.detach(), y.tangent),
    "not finite": lambda y: Pair(y.value, y.tangent * torch.nan),
    "last sample": last_sample_wrong,
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.cpu
def test_a_fault_costs_one_tiling_at_one_shape(bench, fault):
    bench.faults[3, 8] = FAULTS[fault]
    assert (bench.served(8), bench.served(16)) == (2, 3)


@pytest.mark.cpu
def test_the_twin_serves_where_all_fail_and_attention_keeps_its_kernel(bench, capsys):
    bench.faults = {(tiling, 8): cannot_launch for tiling in (1, 2, 3)}
    bench.seconds[None] = 5.0
    assert bench.served(8) is None and "failed at 6 x 8 x 4 x 4" in capsys.readouterr().err
    q = torch.randn(2, 1, 8, 16, device=bench.gpu.device).half()
    attention(*[Pair(q, q)] * 3)
    assert [bool(verdict.tiling) for verdict in choice.verdicts.values()] == [False, True]


@pytest.mark.cpu
def test_a_faster_twin_wins(bench):
    bench.seconds[None] = 0.5
    assert bench.served() is None


@pytest.mark.cpu
def test_a_verdict_is_kept_by_card_and_versions(bench, monkeypatch):
    def anew():
        choice.verdicts.clear()
        return bench.served()

    assert bench.served() == 3
    bench.seconds[1] = 0.1
    assert anew() == 3
    monkeypatch.setattr(choice, "card_of", lambda _: Card("Another", 89, 128))
    assert anew() == 1
    bench.seconds[2] = 0.01
    monkeypatch.setattr(choice, "_versions", lambda: ("newer",))
    assert anew() == 2
    kept = [json.loads(path.read_text())["tiling"] for path in choice.cache_folder("kernels").glob("*/*.json")]
    assert sorted(kept) == [[1], [2], [3]]


@pytest.mark.cpu
def test_a_kernel_that_stops_the_gpu_is_not_tried_again(bench, monkeypatch, refused):
    bench.faults[1, 8] = cannot_launch
    with monkeypatch.context() as patch:

        def is_alive(device):
            """From now on even restoring a generator fails, as on a card."""
            patch.setattr(bench.gpu.generator, "set_state", cannot_launch)
            return False

        patch.setattr(trial, "is_alive", is_alive)
        patch.setattr(app, "application", lambda _: seeded(bench.gpu.device)(bench.served))
        assert "the same command again" in refused()
    assert bench.served() is None


@pytest.mark.cpu
def test_a_trial_leaves_the_generator_alone(bench):
    x, ones = torch.randn(2, 8, 4, 4, device=bench.gpu.device), Pair(torch.ones(8, device=bench.gpu.device))
    before = bench.gpu.generator.get_state()
    norm.activate(Pair(x, x), ones, ones, 2)
    assert choice.verdicts and torch.equal(bench.gpu.generator.get_state(), before)


@pytest.mark.cpu
def test_a_trial_times_one_call_in_the_best_of_its_rounds(monkeypatch):
    """By a clock that only the work moves. The first call compiles, and a neighbour disturbs the first round."""
    costs, spent = iter([60, 1, *[0.75] * 4, *[0.25] * 4, *[0.5] * 4]), []
    monkeypatch.setattr("time.perf_counter", lambda: sum(spent))
    with simulated_cuda() as gpu:
        assert device_seconds(lambda: spent.append(next(costs)), gpu.device) == 0.25


def test_a_command_that_loaded_triton_ends_with_its_own_words():
    output = finish(start("-c", "import triton; from scm.cli.app import main; main()", "--help"))
    assert output.splitlines()[-1].split()[0] == "doctor"
