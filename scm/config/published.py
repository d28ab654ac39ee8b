"""The `published` block of a built-in recipe: the FIDs that its paper reports. It is no setting, and not inherited."""

from dataclasses import dataclass, field

from scm.config import recipes


@dataclass(frozen=True)
class Benchmark:
    title: str
    image_count: int  # of the training set, all of which is the reference
    statistics_files: tuple[str, ...]  # the names under which EDM and ADM publish its statistics
    source_names: tuple[str, ...] = ()  # that identify it as `data.source`; if empty, `image_count` does


BENCHMARKS = {
    "cifar10": Benchmark(
        "the original CIFAR-10",
        50_000,
        ("cifar10-32x32.npz",),
        ("cifar10", "cifar-10-python.tar.gz", "cifar-10-batches-py", "cifar-10-binary.tar.gz", "cifar-10-batches-bin"),
    ),
    "imagenet64": Benchmark("ImageNet 64", 1_281_167, ("imagenet-64x64.npz", "VIRTUAL_imagenet64_labeled.npz")),
    "imagenet512": Benchmark("ImageNet 512", 1_281_167, ("VIRTUAL_imagenet512.npz",)),
}


@dataclass(frozen=True)
class PublishedResults:
    """Each list has one value for each of `steps`, and is stored under the `net.width` of its network."""

    source: str
    benchmark: str  # a key of `BENCHMARKS`
    steps: list[int]
    fid: dict[str, list[float]]
    guidance: dict[str, list[float]] = field(default_factory=dict)  # 1 if absent
    note: str | None = None  # how the paper's setup differs from the recipe's


def read_published_results(recipe: str) -> PublishedResults | None:
    path = recipes.BUILT_IN / f"{recipe}.yaml"
    block = recipes.read_yaml(path).get("published") if path.is_file() else None
    return PublishedResults(**block) if block else None
